"""A run's stored settings against the config: the cases in which every shape fits and the outputs differ."""

import math
import shlex
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from fsdpconv import jsonfile
from fsdpconv.codes import Code
from fsdpconv.errors import DamagedError, UnsupportedError
from fsdpconv.model.config import Config
from fsdpconv.names.trainer import Attention, SavedRun
from fsdpconv.problems import Problem

# What transformers takes where an old config has no epsilon.
_DEFAULT_EPSILON = dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "qwen2_moe", "qwen3_moe", "deepseek_v3"), 1e-6)
_DEFAULT_EPSILON["mixtral"] = 1e-5
_EPSILONS = ("rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon")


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

    def problem(self, config: Config) -> Problem:
        setting = shlex.quote(f"{self.field}={jsonfile.inline(self.remedy)}")
        return Problem(
            Code.SETTINGS,
            f"The run had {self.setting}={self.trained}, but config.json from {config.origin} has "
            f"{self.field}={jsonfile.inline(self.stated)}.",
            f"Check --model, or correct it with --set-config {setting}.",
        )


class Words(NamedTuple):
    """What one trainer calls the settings that all have."""

    heads: str
    groups: str = ""
    head_size: str = ""
    epsilon: str = ""
    tokens: str = ""
    """The vocabulary without its padding."""


def validate_settings(run: SavedRun, words: Words) -> None:
    settings, config = run.settings, run.config
    tokens, size = settings.get(words.tokens), config.number("vocab_size")
    is_padded_size = tokens == settings.get("padded_vocab_size") and type(tokens) is int and tokens % 64 == 0
    sizes = list(_shape_of_attention(settings, config, words)) if settings else []
    if type(tokens) is int and size and tokens > size and not is_padded_size:
        sizes.append(Pair(words.tokens, tokens, "vocab_size", size))
    for pair in sizes:
        if pair.differs:  # The tensors are cut by these, so there is no result to allow.
            raise DamagedError(str(pair.problem(config)))
    field = next((name for name in _EPSILONS if name in config.fields), _EPSILONS[0])
    stated = config.fields.get(field, _DEFAULT_EPSILON.get(config.model_type))
    report_differences([Pair(words.epsilon, settings.get(words.epsilon), field, stated)], run)


def report_differences(pairs: Iterable[Pair], run: SavedRun) -> None:
    run.problems.extend(pair.problem(run.config) for pair in pairs if pair.differs)


def ties_head(settings: Mapping[str, Any]) -> bool:
    """Whether they say that the head shared the embedding's weights."""
    is_shared = any(
        settings.get(name) is True
        for name in ("share_embeddings_and_output_weights", "weight_tying", "tie_word_embeddings")
    )
    return is_shared or settings.get("untie_embeddings_and_output_weights") is False


def unsupported(setting: str, value: Any) -> UnsupportedError:
    return UnsupportedError(
        f"The run had {setting}={value}, which transformers' model does not have, so it would give other outputs. "
        "--names stored keeps the trainer's tensors as they are."
    )


def _shape_of_attention(settings: Mapping[str, Any], config: Config, words: Words) -> Iterator[Pair]:
    field = "n_head" if "n_head" in config.fields else "num_attention_heads"
    yield Pair(words.heads, settings.get(words.heads), field, config.number(field))
    if config.number("num_key_value_heads") and not config.number("kv_lora_rank"):
        attention = Attention.of(config)
        yield Pair(words.groups, settings.get(words.groups), "num_key_value_heads", attention.groups)
        yield Pair(words.head_size, settings.get(words.head_size), "head_dim", attention.size)
