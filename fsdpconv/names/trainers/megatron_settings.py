"""The arguments of a Megatron run that change its outputs and none of its shapes."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from fsdpconv.containers.torch_file import open_torch_file
from fsdpconv.containers.unpickler import Record
from fsdpconv.model.config import Config
from fsdpconv.names.attention_settings import UNSCALED, Setting, compare_scaling, compare_theta, yarn_gain
from fsdpconv.names.saved_files import SavedFiles, is_plain
from fsdpconv.names.settings import Pair, Words, report_differences, unsupported, validate_settings
from fsdpconv.names.trainer import Attention, SavedRun
from fsdpconv.readers.checkpoint import dotted

Settings = Mapping[str, Any]

# Each changes what the stored values mean, or what is computed with them, and no mapped model does likewise.
_UNSUPPORTED = (
    "activation_func_clamp_value",
    "apply_layernorm_1p",
    "apply_residual_connection_post_layernorm",
    "attention_output_gate",
    "glu_linear_offset",
    "layernorm_zero_centered_gamma",
    "moe_apply_probs_on_input",
    "moe_mlp_glu_interleave_size",
    "no_rope_freq",
    "qk_l2_norm",
    "quick_geglu",
    "rotary_interleaved",
    "squared_relu",
    "use_mup",
)
# The fields of each mixture's router, with transformers' defaults. What a type has no field for is fixed.
_ROUTERS: dict[str, dict[str, Any]] = {
    "mixtral": {},
    "qwen2_moe": {"norm_topk_prob": False},
    "qwen3_moe": {"norm_topk_prob": False},
    "deepseek_v3": {"norm_topk_prob": True, "routed_scaling_factor": 2.5, "n_group": 8, "topk_group": 4},
}


def validate_against_config(run: SavedRun) -> None:
    settings, config = run.settings, run.config
    for name, is_supported in _support(settings, config):
        if not is_supported:
            raise unsupported(name, settings[name])
    # Without that flag, num_query_groups has a default of 1 that is not used.
    groups = "num_query_groups" if settings.get("group_query_attention", True) else "num_attention_heads"
    epsilon = "norm_epsilon" if "norm_epsilon" in settings else "layernorm_epsilon"
    validate_settings(run, Words("num_attention_heads", groups, "kv_channels", epsilon, "vocab_size"))
    report_differences(_layers(settings, config), run)
    if config.model_type in _ROUTERS and (settings.get("num_experts") or settings.get("num_moe_experts")):
        report_differences(_router(settings, config), run)
    compare_theta(run, Setting("rotary_base", settings.get("rotary_base")))
    if scaling := _latent_scaling(settings) if settings.get("multi_latent_attention") else _rope_scaling(settings):
        compare_scaling(run, scaling)


def _support(settings: Settings, config: Config) -> Iterator[tuple[str, bool]]:
    """Settings that the config has no field for, and whether the model computes what they ask."""
    yield from ((name, not settings.get(name)) for name in _UNSUPPORTED)
    yield "rotary_percent", settings.get("rotary_percent") in (None, 1)
    yield "position_embedding_type", settings.get("position_embedding_type") not in ("none", "relative")
    yield "softmax_type", settings.get("softmax_type") in (None, "vanilla")
    scale = settings.get("softmax_scale")
    if isinstance(scale, float) and config.model_type != "deepseek_v3":
        yield "softmax_scale", math.isclose(scale, Attention.of(config).size ** -0.5, rel_tol=1e-4)
    has_window = config.model_type in ("mistral", "mixtral") or bool(config.fields.get("use_sliding_window"))
    yield "window_size", has_window or _window(settings) is None


def _window(settings: Settings) -> int | None:
    """How many earlier tokens each one sees."""
    window = settings.get("window_size")
    return (
        window[0] if isinstance(window, list | tuple) and window and type(window[0]) is int and window[0] > 0 else None
    )


def _layers(settings: Settings, config: Config) -> Iterator[Pair]:
    fields = config.fields
    if isinstance(settings.get("swiglu"), bool):
        wanted = "silu" if settings["swiglu"] else "gelu"
        yield Pair(
            "swiglu",
            settings["swiglu"],
            "hidden_act",
            str(fields.get("hidden_act", "silu")).replace("swish", "silu"),
            wanted,
        )
    # transformers counts the token itself too. Some converters copy the number without allowing for that.
    if (window := _window(settings)) and fields.get("sliding_window") != window:
        yield Pair(
            "window_size", settings["window_size"], "sliding_window", fields.get("sliding_window") or 0, window + 1
        )
    if config.model_type == "deepseek_v3":
        yield Pair("multi_latent_attention", True, "rope_interleave", fields.get("rope_interleave", True))


def _router(settings: Settings, config: Config) -> Iterator[Pair]:
    defaults = _ROUTERS[config.model_type]
    fixed = {"norm_topk_prob": True, "routed_scaling_factor": 1.0, "n_group": 1, "topk_group": 1}
    stated = fixed | {field: config.fields.get(field, default) for field, default in defaults.items()}
    yield Pair(
        "moe_router_topk", settings.get("moe_router_topk"), "num_experts_per_tok", config.number("num_experts_per_tok")
    )
    scoring = "sigmoid" if config.model_type == "deepseek_v3" else "softmax"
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
    common = common[0] if isinstance(common, list) and common else common
    arguments = common.get("args") if isinstance(common, dict) else None
    fields = arguments.fields if isinstance(arguments, Record) else arguments if isinstance(arguments, dict) else {}
    # verl, Megatron Bridge and NeMo store no arguments, but the model's config.
    return (
        {name: value for name, value in fields.items() if is_plain(value)}
        or files.json("transformer_config.json")
        or files.yaml("run_config.yaml", "model")
        or files.yaml("context/model.yaml", "config")
    )
