"""The arguments of a Megatron run that change its outputs and none of its shapes."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from fsdpconv import limits
from fsdpconv.containers.torch_file import open_torch_file
from fsdpconv.containers.unpickler import Record
from fsdpconv.model.config import Config
from fsdpconv.model.rope import PARAMETERS, PARTIAL
from fsdpconv.names.attention_settings import (
    UNSCALED,
    Setting,
    compare_scaling,
    compare_theta,
    compare_windows,
    stated_rope,
    yarn_gain,
)
from fsdpconv.names.saved_files import SavedFiles, is_plain
from fsdpconv.names.settings import Pair, Words, report_differences, unsupported, validate_settings
from fsdpconv.names.trainer import Attention, SavedRun
from fsdpconv.names.trainers.megatron_families import Family
from fsdpconv.readers.checkpoint import dotted

Settings = Mapping[str, Any]

# Each changes what the stored values mean, or what is computed with them, and no mapped model does likewise.
_UNSUPPORTED = (
    "apply_residual_connection_post_layernorm",
    "moe_apply_probs_on_input",
    "moe_mlp_glu_interleave_size",
    "no_rope_freq",
    "qk_l2_norm",
    "rotary_interleaved",
    "squared_relu",
    "use_mup",
)
_LESS_ONE = ("apply_layernorm_1p", "layernorm_zero_centered_gamma")
_GELU = "gelu_pytorch_tanh"
# The share of each head that RoPE rotates, where a config does not say.
_ROTATED = {"glm4_moe": 0.5, "qwen3_next": 0.25, "qwen3_5": 0.25, "qwen3_5_moe": 0.25}


def validate_against_config(run: SavedRun, family: Family) -> None:
    settings, config = run.settings, run.config
    for name, is_supported in _support(settings, config, family):
        if name in settings and not is_supported:
            raise unsupported(name, settings[name])
    # Without that flag, num_query_groups has a default of 1 that is not used.
    groups = "num_query_groups" if settings.get("group_query_attention", True) else "num_attention_heads"
    epsilon = "norm_epsilon" if "norm_epsilon" in settings else "layernorm_epsilon"
    validate_settings(run, Words("num_attention_heads", groups, "kv_channels", epsilon, "vocab_size"))
    report_differences(_layers(settings, config, family), run)
    if family.router is not None and (settings.get("num_experts") or settings.get("num_moe_experts")):
        report_differences(_router(settings, config, family), run)

    _compare_windows(run, family)

    theta = settings.get("rotary_base")
    if family.name == "gemma3":  # Megatron Bridge has a base for the local layers, and one for the global ones.
        for kind, each in zip(
            ("sliding_attention", "full_attention"),
            theta if isinstance(theta, list | tuple) else (None, theta),
            strict=False,
        ):
            compare_theta(run, Setting("rotary_base", each), kind)
        if isinstance(theta, list | tuple) and (factor := settings.get("rope_scaling_factor")):
            compare_scaling(
                run, Setting("rope_scaling_factor", factor, {"rope_type": "linear", "factor": factor}), "full_attention"
            )
        return
    compare_theta(run, Setting("rotary_base", theta))
    if scaling := _latent_scaling(settings) if settings.get("multi_latent_attention") else _rope_scaling(settings):
        compare_scaling(run, scaling)


def _support(settings: Settings, config: Config, family: Family) -> Iterator[tuple[str, bool]]:
    """Settings that the config has no field for, and whether the model computes what they ask."""
    is_gpt_oss, is_gemma = family.name == "gpt_oss", family.name.startswith("gemma")
    yield from ((name, not settings.get(name)) for name in _UNSUPPORTED)
    is_less_one = any(map(settings.get, _LESS_ONE))
    yield from (
        (name, is_less_one == family.has_norms_less_one or bool(settings.get(name)) != is_less_one)
        for name in _LESS_ONE
    )
    yield "attention_output_gate", bool(settings.get("attention_output_gate")) == family.has_gated_delta
    yield "quick_geglu", is_gpt_oss or not settings.get("quick_geglu")
    yield "activation_func_clamp_value", bool(settings.get("activation_func_clamp_value")) == is_gpt_oss
    yield "glu_linear_offset", (settings.get("glu_linear_offset") or 0) == int(is_gpt_oss)
    yield "softmax_type", (settings.get("softmax_type") or "vanilla") == ("learnable" if is_gpt_oss else "vanilla")
    yield "rotary_percent", family.name in _ROTATED or settings.get("rotary_percent") in (None, 1)
    yield "position_embedding_type", settings.get("position_embedding_type") not in ("none", "relative")
    scale = settings.get("softmax_scale")
    if isinstance(scale, float) and not family.has_latent_attention and not is_gemma:
        yield "softmax_scale", math.isclose(scale, Attention.of(config).size ** -0.5, rel_tol=1e-4)
    has_window = (
        family.name in ("mistral", "mixtral") or is_gpt_oss or is_gemma or config.fields.get("use_sliding_window")
    )
    yield "window_size", bool(has_window) or _window(settings) is None


def _window(settings: Settings) -> int | None:
    """How many earlier tokens each one sees."""
    window = settings.get("window_size")
    return (
        window[0] if isinstance(window, list | tuple) and window and type(window[0]) is int and window[0] > 0 else None
    )


def _compare_windows(run: SavedRun, family: Family) -> None:
    settings, stated = run.settings, run.config.number("sliding_window")
    window, skipped, length = _window(settings), settings.get("window_attn_skip_freq"), settings.get("seq_length")
    # transformers counts the token itself too. Some converters copy the number without allowing for that.
    size = window and (window if window == stated else window + 1)
    if family.name.startswith("gemma") and skipped is None:  # Bridge's attention for Gemma chooses its own layers.
        report_differences([Pair("window_size", window, "sliding_window", stated or 0, size)], run)
        return
    if "window_size" not in settings or (not window and type(length) is int and length <= (stated or 0)):
        return  # A window that no sequence has filled makes no difference.
    depth = min(run.config.number("num_hidden_layers") or 0, limits.STACKED)
    if not isinstance(skipped, list | tuple):
        skipped = [type(skipped) is not int or skipped < 1 or (number + 1) % skipped for number in range(depth)]
    compare_windows(run, "window_size", [size if slides else None for slides in skipped])


def _layers(settings: Settings, config: Config, family: Family) -> Iterator[Pair]:
    fields, rope = config.fields, stated_rope(config)
    if family.name.startswith("gemma"):
        if isinstance(scale := settings.get("softmax_scale"), float) and scale > 0:
            yield Pair(
                "softmax_scale",
                scale,
                "query_pre_attn_scalar",
                fields.get("query_pre_attn_scalar", 256),
                round(scale**-2),
            )
        if isinstance(is_silu := settings.get("swiglu"), bool):
            stated = fields.get("hidden_activation") or _GELU
            if is_silu != (stated in ("silu", "swish")):
                yield Pair("swiglu", is_silu, "hidden_activation", stated, "silu" if is_silu else _GELU)
        for name in ("attn_logit_softcapping", "final_logit_softcapping"):
            yield Pair(name, settings.get(name), name, fields.get(name))
    elif family.name == "gpt_oss":
        clamp = "activation_func_clamp_value"
        yield Pair(clamp, settings.get(clamp), "swiglu_limit", fields.get("swiglu_limit", 7.0))
    elif isinstance(settings.get("swiglu"), bool):
        stated = str(fields.get("hidden_act", "silu")).replace("swish", "silu")
        yield Pair("swiglu", settings["swiglu"], "hidden_act", stated, "silu" if settings["swiglu"] else "gelu")
    if family.name in _ROTATED:
        share = rope.get(PARTIAL, _ROTATED[family.name])
        yield Pair("rotary_percent", settings.get("rotary_percent"), f"{PARAMETERS}.{PARTIAL}", share)
    yield Pair("mrope_section", settings.get("mrope_section"), f"{PARAMETERS}.mrope_section", rope.get("mrope_section"))
    for name in (
        ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim") if family.has_gated_delta else ()
    ):
        yield Pair(f"linear_{name}", settings.get(f"linear_{name}"), f"linear_{name}", fields.get(f"linear_{name}"))
    if family.has_latent_attention:
        yield Pair("multi_latent_attention", True, "rope_interleave", fields.get("rope_interleave", True))


def _router(settings: Settings, config: Config, family: Family) -> Iterator[Pair]:
    defaults, scoring = family.router or {}, family.scoring
    fixed = {"norm_topk_prob": True, "routed_scaling_factor": 1.0, "n_group": 1, "topk_group": 1}
    stated = fixed | {field: config.fields.get(field, default) for field, default in defaults.items()}
    yield Pair(
        "moe_router_topk", settings.get("moe_router_topk"), "num_experts_per_tok", config.number("num_experts_per_tok")
    )
    if settings.get("moe_router_score_function", scoring) != scoring:
        raise unsupported("moe_router_score_function", settings["moe_router_score_function"])
    for setting, field, wanted in _routing(settings, scoring, stated):
        pair = Pair(setting, settings.get(setting), field, stated[field], wanted)
        if setting in settings and pair.differs and field not in defaults:
            raise unsupported(setting, settings[setting])
        if setting in settings:
            yield pair


def _routing(settings: Settings, scoring: str, stated: dict[str, Any]) -> Iterator[tuple[str, str, Any]]:
    """Each setting with its field, and the value that it asks of that."""
    if scoring == "softmax":  # A softmax over the chosen experts alone adds up to one.
        yield "moe_router_pre_softmax", "norm_topk_prob", not settings.get("moe_router_pre_softmax")
    elif settings.get("moe_router_topk") != 1:
        yield "moe_router_score_function", "norm_topk_prob", True
    yield (
        "moe_router_topk_scaling_factor",
        "routed_scaling_factor",
        settings.get("moe_router_topk_scaling_factor") or 1.0,
    )
    chosen = settings.get("moe_router_group_topk")
    groups = settings.get("moe_router_num_groups") if chosen else None
    if groups != chosen or stated["n_group"] != stated["topk_group"]:  # To choose every group is to have none.
        yield "moe_router_num_groups", "n_group", groups or 1
        yield "moe_router_group_topk", "topk_group", chosen or 1


def _rope_scaling(settings: Settings) -> Setting | None:
    """None where the settings do not say."""
    if settings.get("position_embedding_type") == "yarn":
        names = {"factor": "rotary_scaling_factor", "truncate": "correction_range_round_to_int"}
        names |= {
            name: name
            for name in ("original_max_position_embeddings", "beta_fast", "beta_slow", "mscale", "mscale_all_dim")
        }
        yarn = {field: value for field, name in names.items() if (value := settings.get(f"yarn_{name}")) is not None}
        return Setting("position_embedding_type", "yarn", {"rope_type": "yarn"} | yarn) if "factor" in yarn else None
    if settings.get("use_rope_scaling"):
        bands = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
        factor = settings.get("rope_scaling_factor", 8.0)
        return Setting("use_rope_scaling", True, {"rope_type": "llama3", "factor": factor} | bands)
    if factor := settings.get("rotary_seq_len_interpolation_factor"):
        return Setting("rotary_seq_len_interpolation_factor", factor, {"rope_type": "linear", "factor": factor})
    return Setting("use_rope_scaling", False, UNSCALED) if settings.get("use_rope_scaling") is False else None


def _latent_scaling(settings: Settings) -> Setting | None:
    """Latent attention has its own RoPE, which is YaRN unless the run says otherwise."""
    factor, kind = settings.get("rotary_scaling_factor"), settings.get("rope_type") or "yarn"
    if not isinstance(factor, int | float):
        return Setting("rope_type", kind, UNSCALED) if kind == "rope" else None
    defaults = {
        "original_max_position_embeddings": 4096,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "mscale": 1.0,
        "mscale_all_dim": 0.0,
    }
    yarn = {
        name: settings[name] if type(settings.get(name)) in (int, float) else each for name, each in defaults.items()
    }
    on_softmax = yarn_gain(factor, yarn["mscale_all_dim"])
    if kind != "yarn" and on_softmax != 1:  # Megatron scales the softmax even so, and transformers only under YaRN.
        raise unsupported("mscale_all_dim", f"{yarn['mscale_all_dim']} without YaRN")
    if kind != "yarn" or factor == 1:
        return Setting("rope_type", kind, UNSCALED) if kind != "yarn" else Setting("rotary_scaling_factor", 1, UNSCALED)
    meaning = {"rope_type": "yarn", "factor": float(factor)} | yarn
    if yarn["mscale"] != 1 and not (yarn["mscale"] and on_softmax != 1):  # transformers heeds only both together.
        meaning["attention_factor"] = yarn_gain(factor, yarn["mscale"]) / on_softmax
    shown = ", ".join(f"{name}={value}" for name, value in ({"rotary_scaling_factor": factor} | yarn).items())
    return Setting("rope_type", f"yarn with {shown}", meaning)


def stored_settings(files: SavedFiles) -> Settings:
    """Megatron's arguments are in common.pt, and since Megatron Core 0.19 in an item of the checkpoint."""
    items = [value for path, value in files.checkpoint.values.items() if dotted(path).startswith("common_state")]
    common = items[0].load() if items else None
    if common is None and files.folders and "common.pt" in files.folders[0].names:
        common = open_torch_file((files.folders[0].place / "common.pt").open()).root
    if ("args",) in files.checkpoint.values:  # In the per-rank files and in fsdp_dtensor, beside the weights.
        common = {"args": files.checkpoint.values["args",].load()}
    common = common[0] if isinstance(common, list) and common else common
    arguments = common.get("args") if isinstance(common, dict) else None
    fields = arguments.fields if isinstance(arguments, Record) else arguments if isinstance(arguments, dict) else {}
    # verl, Megatron Bridge and NeMo store no arguments, but the model's config.
    settings = {name: value for name, value in fields.items() if is_plain(value)}
    settings = settings or files.json("transformer_config.json")
    if not settings and (of_bridge := files.yaml("run_config.yaml", "model")):
        return of_bridge | {"ckpt_format": files.yaml("run_config.yaml", "checkpoint").get("ckpt_format")}
    return settings or files.yaml("context/model.yaml", "config")
