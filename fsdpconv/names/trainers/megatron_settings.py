"""Megatron's stored arguments against the config: the cases in which every shape fits and the outputs differ."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from fsdpconv.errors import DamagedError, UnsupportedError
from fsdpconv.model.config import Config
from fsdpconv.names.trainer import Attention, Run

# Each changes what the stored values mean, or what is computed with them, and no mapped model does likewise.
UNSUPPORTED = (
    "apply_layernorm_1p",
    "apply_residual_connection_post_layernorm",
    "attention_output_gate",
    "layernorm_zero_centered_gamma",
    "moe_apply_probs_on_input",
    "moe_mlp_glu_interleave_size",
    "no_rope_freq",
    "qk_l2_norm",
    "quick_geglu",
    "rotary_interleaved",
    "squared_relu",
)


class _Pair(NamedTuple):
    setting: str
    trained: Any
    field: str
    stated: Any

    @property
    def differs(self) -> bool:
        are_numbers = all(type(value) in (int, float) for value in (self.trained, self.stated))
        return are_numbers and not math.isclose(self.trained, self.stated, rel_tol=1e-6)

    def describe(self, config: Config) -> str:
        return (
            f"The run had {self.setting}={self.trained}, but config.json from {config.origin} has "
            f"{self.field}={self.stated}. Check --model, or correct it with --set-config {self.field}={self.trained}."
        )


def hold_settings_against_config(run: Run) -> None:
    settings, config = run.settings, run.config
    _refuse_unsupported(settings)
    for pair in _pairs(settings, config):
        if pair.differs:
            raise DamagedError(pair.describe(config))
    tokens, size = settings.get("vocab_size"), config.number("vocab_size")
    is_padded_size = tokens == settings.get("padded_vocab_size") and type(tokens) is int and tokens % 64 == 0
    if type(tokens) is int and size and tokens > size and not is_padded_size:
        raise DamagedError(_Pair("vocab_size", tokens, "vocab_size", size).describe(config))
    name = "norm_epsilon" if "norm_epsilon" in settings else "layernorm_epsilon"
    epsilon = _Pair(name, settings.get(name), "rms_norm_eps", config.fields.get("rms_norm_eps"))
    if epsilon.differs:
        run.cautions.append(epsilon.describe(config))


def _refuse_unsupported(settings: Mapping[str, Any]) -> None:
    names = [name for name in UNSUPPORTED if settings.get(name)]
    if settings.get("rotary_percent") not in (None, 1):
        names.append("rotary_percent")
    if settings.get("position_embedding_type") in ("none", "relative"):
        names.append("position_embedding_type")
    if names:
        raise UnsupportedError(
            f"The run had {names[0]}={settings[names[0]]}, which transformers' model does not have, so it would "
            "give other outputs. --names stored keeps Megatron's tensors as they are."
        )


def _pairs(settings: Mapping[str, Any], config: Config) -> Iterator[_Pair]:
    def pair(setting: str, field: str, stated: Any = None) -> _Pair:
        return _Pair(setting, settings.get(setting), field, config.fields.get(field) if stated is None else stated)

    attention = Attention.of(config)
    yield pair("num_attention_heads", "num_attention_heads")
    if config.model_type != "deepseek_v3":
        # Without that flag, num_query_groups has a default of 1 that is not used.
        is_grouped = settings.get("group_query_attention", True)
        yield pair("num_query_groups" if is_grouped else "num_attention_heads", "num_key_value_heads", attention.groups)
        yield pair("kv_channels", "head_dim", attention.size)
    rope = config.fields.get("rope_parameters")
    if isinstance(rope, dict):
        yield pair("rotary_base", "rope_parameters.rope_theta", rope.get("rope_theta"))
    else:
        yield pair("rotary_base", "rope_theta")
    if settings.get("num_experts") or settings.get("num_moe_experts"):
        yield pair("moe_router_topk", "num_experts_per_tok")
        yield pair("moe_router_topk_scaling_factor", "routed_scaling_factor")
