"""The fields of litgpt's model_config.yaml that change the outputs and no shape."""

from collections.abc import Mapping
from typing import Any

from fsdpconv.model.rope import PARAMETERS, PARTIAL
from fsdpconv.names.attention_settings import (
    UNSCALED,
    Setting,
    compare_scaling,
    compare_theta,
    compare_windows,
    layer_kinds,
    stated_rope,
)
from fsdpconv.names.settings import Pair, Words, report_differences, unsupported, validate_settings
from fsdpconv.names.trainer import SavedRun

# Those that a config has under another name, if its model has them at all.
_FIELDS = {
    "attention_scores_scalar": "query_pre_attn_scalar",
    "attention_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "parallel_residual": "use_parallel_residual",
}


def validate_against_config(run: SavedRun) -> None:
    settings, config = run.settings, run.config
    validate_settings(run, Words("n_head", "n_query_groups", "head_size", "norm_eps", "vocab_size"))
    if settings.get("rope_interleave"):
        raise unsupported("rope_interleave", True)
    pairs = [Pair(name, settings.get(name), field, config.fields.get(field)) for name, field in _FIELDS.items()]
    share = stated_rope(config).get(PARTIAL)
    report_differences(
        [*pairs, Pair("rotary_percentage", settings.get("rotary_percentage"), f"{PARAMETERS}.{PARTIAL}", share)], run
    )

    kinds = layer_kinds(config)
    if "sliding_window_size" in settings:
        slides = _flags(settings, "sliding_window_indices", len(kinds))
        compare_windows(
            run, "sliding_window_size", [settings["sliding_window_size"] if each else None for each in slides]
        )
    local_theta = settings.get("rope_local_base_freq")
    are_local = _flags(settings, "rope_indices", len(kinds)) if local_theta else [False] * len(kinds)
    if local_theta and "rope_indices" not in settings:
        are_local = [kind == "sliding_attention" for kind in kinds]
    ropes = dict.fromkeys(zip(kinds, are_local, strict=False))
    if len(ropes) > len(set(kinds)) and not run.problems:  # transformers has one RoPE for each kind of layer.
        raise unsupported("rope_indices", settings.get("rope_indices"))
    for kind, is_local in ropes:
        name = "rope_local_base_freq" if is_local else "rope_base"
        if kind != "sliding_attention" or "rope_local_base_freq" in settings:
            compare_theta(run, Setting(name, settings.get(name)), kind)
            if {"rope_adjustments", "rope_condense_ratio"} & settings.keys():
                compare_scaling(run, _scaling(settings, is_local=is_local), kind)


def _flags(settings: Mapping[str, Any], name: str, depth: int) -> list[bool]:
    """One for each layer. Releases before 0.5.8 had a stride for the window instead."""
    if isinstance(flags := settings.get(name), list):
        return [bool(flag) for flag in flags[:depth]]
    stride = settings.get("sliding_window_layer_stride") or settings.get("sliding_window_layer_placing")
    stride = stride if type(stride) is int else 2 if stride == "interleaved" else 1
    return [layer % stride == 0 for layer in range(depth)]


def _scaling(settings: Mapping[str, Any], *, is_local: bool) -> Setting:
    """`rope_condense_ratio` divides the positions of all layers. The adjustments are not for the local ones."""
    ratio, adjustments = settings.get("rope_condense_ratio") or 1, settings.get("rope_adjustments")
    if is_local or not isinstance(adjustments, dict) or "factor" not in adjustments:
        if ratio == 1:
            return Setting("rope_adjustments", None, UNSCALED)
        return Setting("rope_condense_ratio", ratio, {"rope_type": "linear", "factor": ratio})
    if ratio != 1 or {"beta_fast", "beta_slow"} & adjustments.keys():  # Its YaRN is not transformers'.
        raise unsupported("rope_adjustments", adjustments)
    if "low_freq_factor" not in adjustments:
        return Setting("rope_adjustments", adjustments, {"rope_type": "linear", "factor": adjustments["factor"]})
    bands = {name: adjustments.get(name) for name in ("factor", "low_freq_factor", "high_freq_factor")}
    length = {"original_max_position_embeddings": adjustments.get("original_max_seq_len")}
    return Setting("rope_adjustments", adjustments, {"rope_type": "llama3"} | bands | length)
