"""A run's RoPE and sliding windows against the config's. Each trainer first puts its own in transformers' terms."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from fsdpconv.model import families, rope
from fsdpconv.model.config import Config
from fsdpconv.model.rope import Fields
from fsdpconv.names.settings import Pair, report_differences, unsupported
from fsdpconv.names.trainer import SavedRun

UNSCALED = {"rope_type": "default"}
_SLIDING, _FULL = "sliding_attention", "full_attention"
_LENGTH = "original_max_position_embeddings"
_ALL_LAYERS_SLIDE = ("mistral", "mixtral", "phi3")
# Where a config does not list its layers, every nth has full attention.
_FULL_EVERY = {"gpt_oss": 2, "gemma2": 2, "gemma3_text": 6, "olmo3": 4}
_WINDOW_ON_REQUEST = ("qwen2", "qwen3")
_USUAL_WINDOW = 4096


class Setting(NamedTuple):
    name: str
    value: Any
    """As the trainer has stored it."""
    meaning: Any = None
    """In transformers' terms, if that is something else."""


def compare_theta(run: SavedRun, theta: Setting, kind: str = rope.EVERY_LAYER) -> None:
    fields = run.config.fields
    has_old_form = not kind and rope.PARAMETERS not in fields and "rotary_emb_base" not in fields
    field = rope.THETA if has_old_form else ".".join(filter(None, (rope.PARAMETERS, kind, rope.THETA)))
    report_differences([Pair(theta.name, theta.value, field, stated_rope(run.config, kind).get(rope.THETA))], run)


def compare_scaling(run: SavedRun, scaling: Setting, kind: str = rope.EVERY_LAYER) -> None:
    """Its meaning is a `rope_scaling`."""
    config = run.config
    stated = rope.scaling_of(stated_rope(config, kind))
    found, wanted = _effect(stated, config), _effect(scaling.meaning, config)
    if any(Pair("", wanted[name], "", found.get(name, math.nan)).differs for name in wanted) or len(found) != len(
        wanted
    ):
        has_old_form = not kind and rope.PARAMETERS not in config.fields
        field = rope.SCALING if has_old_form else ".".join(filter(None, (rope.PARAMETERS, kind)))
        run.problems.append(Pair(scaling.name, scaling.value, field, stated, scaling.meaning).problem(config))


def stated_rope(config: Config, kind: str = rope.EVERY_LAYER) -> Fields:
    by_default = rope.settings({"model_type": config.model_type} | families.defaults_in_4(config.model_type), by_4=True)
    return rope.unscaled(by_default.get(kind, {})) | config.rope(()).get(kind, {})


def layer_kinds(config: Config) -> list[str]:
    """For each layer, the kind that its RoPE is stated for."""
    if rope.EVERY_LAYER in config.rope(()):
        return [rope.EVERY_LAYER] * len(_windows(config))
    return [_SLIDING if window else _FULL for window in _windows(config)]


def compare_windows(run: SavedRun, name: str, trained: Sequence[Any]) -> None:
    """For each layer, how many tokens each one sees, itself included. None is for all."""
    config, stated = run.config, _windows(run.config)
    longest = config.number("max_position_embeddings")

    def effective(windows: Sequence[Any]) -> list[int | None]:
        return [each if type(each) is int and 0 < each < (longest or math.inf) else None for each in windows]

    if len(trained) != len(stated) or effective(trained) == effective(stated):
        return  # Another number of layers shows in the tensors.
    sizes = {each for each in trained if type(each) is int and each > 0}
    has_kinds = config.model_type in (*_FULL_EVERY, *_WINDOW_ON_REQUEST)
    is_uniform = config.model_type in _ALL_LAYERS_SLIDE and len(set(effective(trained))) == 1
    if len(sizes) > 1 or not (has_kinds or is_uniform):
        raise unsupported(name, list(trained))

    def differences() -> Iterator[Pair]:
        size = max(sizes, default=None)
        if size and config.model_type in _WINDOW_ON_REQUEST:
            yield Pair(name, size, "use_sliding_window", bool(config.fields.get("use_sliding_window")), True)
        if size or is_uniform:
            yield Pair(name, size, "sliding_window", _window(config) or 0, size or longest)
        if has_kinds:
            now, wanted = (
                [_SLIDING if each in (*sizes, _window(config) or 0) else _FULL for each in windows]
                for windows in (stated, trained)
            )
            yield Pair(name, list(trained), "layer_types", now, wanted)

    report_differences(differences(), run)


def _window(config: Config) -> int | None:
    by_default = None if config.model_type in ("mixtral", "phi3") else _USUAL_WINDOW
    return config.number("sliding_window") if "sliding_window" in config.fields else by_default


def _windows(config: Config) -> list[int | None]:
    fields, model_type, window = config.fields, config.model_type, _window(config)
    layers = range(min(config.number("num_hidden_layers") or 0, 10_000))
    if model_type in _ALL_LAYERS_SLIDE:
        return [window for _ in layers]
    if model_type not in _FULL_EVERY and not (model_type in _WINDOW_ON_REQUEST and fields.get("use_sliding_window")):
        return [None for _ in layers]
    if isinstance(kinds := fields.get("layer_types"), list):
        return [window if kind == _SLIDING else None for kind in kinds]
    if model_type in _WINDOW_ON_REQUEST:
        first = config.number("max_window_layers")
        return [window if layer >= (28 if first is None else first) else None for layer in layers]
    every = config.number("sliding_window_pattern") or _FULL_EVERY[model_type]
    return [window if (layer + 1) % every else None for layer in layers]


def yarn_gain(factor: float, mscale: float = 1.0) -> float:
    return 0.1 * mscale * math.log(factor) + 1 if factor > 1 else 1.0


def _effect(scaling: Fields, config: Config) -> Fields:
    """The numbers that decide what a scaling computes, with transformers' defaults. Equal scalings have equal ones."""
    kind = scaling["rope_type"]
    given = {name: value for name, value in scaling.items() if type(value) in (int, float) and value}
    factor, length = given.get("factor", 1), given.get(_LENGTH) or config.number("max_position_embeddings")
    if kind == "default" or (kind in ("linear", "llama3", "yarn") and factor == 1 and "attention_factor" not in given):
        return {}
    effect = {"rope_type": kind, "factor": factor}
    if kind == "llama3":
        return (
            effect | {_LENGTH: length} | {name: given.get(name, 0) for name in ("low_freq_factor", "high_freq_factor")}
        )
    if kind != "yarn":
        return effect
    on_softmax = yarn_gain(factor, given.get("mscale_all_dim", 0))
    has_both = {"mscale", "mscale_all_dim"} <= given.keys()
    on_rope = yarn_gain(factor, given["mscale"]) / on_softmax if has_both else yarn_gain(factor)
    return effect | {
        _LENGTH: length,
        "beta_fast": given.get("beta_fast", 32),
        "beta_slow": given.get("beta_slow", 1),
        "truncate": scaling.get("truncate", True),
        "attention_factor": given.get("attention_factor", on_rope),
        "softmax": on_softmax if config.number("kv_lora_rank") else 1.0,  # Only latent attention has that.
    }
