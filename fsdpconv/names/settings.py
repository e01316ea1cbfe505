"""A run's stored settings against the config: the cases in which every shape fits and the outputs differ."""

import math
import shlex
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from fsdpconv import jsonfile
from fsdpconv.errors import DamagedError, UnsupportedError
from fsdpconv.model.config import Config
from fsdpconv.names.trainer import Attention, Run

# What transformers takes where an old config has no rope_theta.
_DEFAULT_THETA = dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "qwen2_moe", "qwen3_moe", "deepseek_v3"), 1e4)
_DEFAULT_THETA["mixtral"] = 1e6


class Pair(NamedTuple):
    setting: str
    trained: Any
    field: str
    stated: Any
    wanted: Any = None
    """What the field should be, where that is not just the setting's value."""

    @property
    def remedy(self) -> Any:
        return self.trained if self.wanted is None else self.wanted

    @property
    def differs(self) -> bool:
        """Not where either side is unknown."""
        if all(type(value) in (int, float) for value in (self.remedy, self.stated)):
            return not math.isclose(self.remedy, self.stated, rel_tol=1e-6)
        return type(self.remedy) is type(self.stated) and self.remedy != self.stated

    def describe(self, config: Config) -> str:
        setting = shlex.quote(f"{self.field}={jsonfile.inline(self.remedy)}")
        return (
            f"The run had {self.setting}={self.trained}, but config.json from {config.origin} has "
            f"{self.field}={jsonfile.inline(self.stated)}. Check --model, or correct it with --set-config {setting}."
        )


class Words(NamedTuple):
    """What one trainer calls the settings that all have."""

    heads: str
    groups: str = ""
    head_size: str = ""
    theta: str = ""
    epsilon: str = ""
    tokens: str = ""
    """The vocabulary without its padding."""


def hold_settings(run: Run, words: Words) -> None:
    settings, config = run.settings, run.config
    refuse_differences(_shape_of_attention(settings, config, words) if settings else (), config)
    tokens, size = settings.get(words.tokens), config.number("vocab_size")
    is_padded_size = tokens == settings.get("padded_vocab_size") and type(tokens) is int and tokens % 64 == 0
    if type(tokens) is int and size and tokens > size and not is_padded_size:
        raise DamagedError(Pair(words.tokens, tokens, "vocab_size", size).describe(config))
    epsilon = Pair(words.epsilon, settings.get(words.epsilon), "rms_norm_eps", config.fields.get("rms_norm_eps"))
    if epsilon.differs:
        run.cautions.append(epsilon.describe(config))


def refuse_differences(pairs: Iterable[Pair], config: Config) -> None:
    for pair in pairs:
        if pair.differs:
            raise DamagedError(pair.describe(config))


def unsupported(setting: str, value: Any) -> UnsupportedError:
    return UnsupportedError(
        f"The run had {setting}={value}, which transformers' model does not have, so it would give other outputs. "
        "--names stored keeps the trainer's tensors as they are."
    )


def _shape_of_attention(settings: Mapping[str, Any], config: Config, words: Words) -> Iterator[Pair]:
    field = "n_head" if "n_head" in config.fields else "num_attention_heads"
    yield Pair(words.heads, settings.get(words.heads), field, config.number(field))
    if config.number("num_key_value_heads") and config.model_type != "deepseek_v3":
        attention = Attention.of(config)
        yield Pair(words.groups, settings.get(words.groups), "num_key_value_heads", attention.groups)
        yield Pair(words.head_size, settings.get(words.head_size), "head_dim", attention.size)
    rope, theta = config.fields.get("rope_parameters"), settings.get(words.theta)
    if isinstance(rope, dict) and "rope_theta" in rope:
        yield Pair(words.theta, theta, "rope_parameters.rope_theta", rope["rope_theta"])
    else:
        yield Pair(
            words.theta, theta, "rope_theta", config.fields.get("rope_theta", _DEFAULT_THETA.get(config.model_type))
        )
