"""The settings in an OLMo-core experiment's config.json that change the outputs and no shape."""

from typing import Any

from fsdpconv.errors import parsing
from fsdpconv.model.folders import CONFIG
from fsdpconv.names.attention_settings import (
    UNSCALED,
    Setting,
    compare_scaling,
    compare_theta,
    compare_windows,
    layer_kinds,
)
from fsdpconv.names.saved_files import SavedFiles, dict_at
from fsdpconv.names.settings import Words, unsupported, validate_settings
from fsdpconv.names.trainer import SavedRun

Block = dict[str, Any]


def stored_settings(files: SavedFiles) -> dict[str, Any]:
    """Those that all blocks agree on, and the whole of the `model`'s."""
    model = dict_at(files.json(CONFIG), "model")
    blocks = [*_named_blocks(model).values(), *dict_at(model, "block_overrides").values()]
    settings = {"embed_scale": model.get("embed_scale"), "model": model} if blocks else {}
    for block in filter(lambda block: isinstance(block, dict), blocks):
        attention = _attention(block)
        own = attention | {"block": block.get("name", "default"), "rope": dict_at(attention, "rope").get("name")}
        own["eps"] = dict_at(block, "layer_norm").get("eps")
        for name in ("block", "rope"):
            own[name] = own[name] if settings.get(name, own[name]) == own[name] else "mixed"
        settings |= {
            name: value if settings.get(name, value) == value or value == "mixed" else None
            for name, value in own.items()
        }
    return settings


def validate_against_config(run: SavedRun) -> None:
    settings = run.settings
    validate_settings(run, Words("n_heads", "n_kv_heads", "head_dim", "eps"))
    if settings.get("rope") == "mixed":
        raise unsupported("rope", "mixed")
    if settings.get("embed_scale") not in (None, 1) and run.config.model_type != "gemma3_text":
        raise unsupported("embed_scale", settings["embed_scale"])
    for name in ("clip_qkv", "scalable_softmax"):
        if settings.get(name):
            raise unsupported(name, settings[name])

    kinds = layer_kinds(run.config)
    with parsing("OLMo-core's config.json"):
        layers = [_attention(_block_of(layer, settings.get("model", {}))) for layer in range(len(kinds))]
        if not all(layers):
            return
        windows = [_window(layer, len(kinds), attention) for layer, attention in enumerate(layers)]
        compare_windows(run, "sliding_window", windows)
        ropes = [_rope(dict_at(attention, "rope")) for attention in layers]
    for kind in dict.fromkeys(kinds):
        first, *others = (each for each, its_kind in zip(ropes, kinds, strict=True) if its_kind == kind)
        if any(each != first for each in others) and not run.problems:  # transformers has one for each kind of layer.
            raise unsupported("rope", "mixed")
        if first:
            compare_theta(run, first[0], kind)
            compare_scaling(run, first[1], kind)


def _named_blocks(model: dict[str, Any]) -> dict[str, Block]:
    block = dict_at(model, "block")
    return {"": block} if isinstance(block.get("name"), str) else {name: dict_at(block, name) for name in block}


def _block_of(layer: int, model: dict[str, Any]) -> Block:
    blocks = _named_blocks(model)
    pattern = model.get("block_pattern") or list(blocks)[:1] or [""]
    return dict_at(dict_at(model, "block_overrides"), str(layer)) or blocks.get(pattern[layer % len(pattern)], {})


def _attention(block: Block) -> dict[str, Any]:
    return dict_at(block, "sequence_mixer") or dict_at(block, "attention")


def _window(layer: int, depth: int, attention: dict[str, Any]) -> int | None:
    """The pattern repeats, and starts after a first layer that is forced to be full. -1 is full attention too."""
    stated = dict_at(attention, "sliding_window")
    skips_first, skips_last = (stated.get(f"force_full_attention_on_{end}_layer", True) for end in ("first", "last"))
    if not stated or (skips_first and layer == 0) or (skips_last and layer == depth - 1):
        return None
    size = stated["pattern"][(layer - bool(skips_first)) % len(stated["pattern"])]
    size = stated.get("window_size") if size is True else size  # Early releases had flags, and one size.
    return size if size and size > 0 else None


def _rope(stated: dict[str, Any]) -> tuple[Setting, Setting] | None:
    """The base and the scaling."""
    if not stated:
        return None
    scaling = {name: value for name, value in dict_at(stated, "scaling").items() if name != "_CLASS_"}
    for name, usual in (("no_global_rope", False), ("partial_rotary_factor", 1), ("attention_rescale_factor", 1)):
        if (value := (stated | scaling).get(name, usual)) != usual:
            raise unsupported(name, value)

    meaning: dict[str, Any] = UNSCALED
    if "factor" in scaling:
        meaning = {"rope_type": "linear", "factor": float(scaling["factor"])}
    if "old_context_len" in scaling:
        meaning = meaning | {"original_max_position_embeddings": scaling["old_context_len"]}
    if "beta_fast" in scaling:
        meaning |= {"rope_type": "yarn"} | {name: float(scaling[name]) for name in ("beta_fast", "beta_slow")}
    elif "high_freq_proportion" in scaling:
        meaning |= {"rope_type": "llama3", "low_freq_factor": 1 / (1 - scaling["low_freq_proportion"])}
        meaning["high_freq_factor"] = 1 / scaling["high_freq_proportion"]
    elif "high_freq_factor" in scaling:  # Early releases had only Llama 3's, under its own names.
        meaning |= {"rope_type": "llama3"} | {name: scaling[name] for name in ("low_freq_factor", "high_freq_factor")}
    theta = (
        Setting("new_theta", scaling["new_theta"]) if "new_theta" in scaling else Setting("theta", stated.get("theta"))
    )
    return theta, Setting("rope.scaling", scaling or None, meaning)
