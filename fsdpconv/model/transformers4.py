"""Makes a config mean the same to transformers 4 as to 5, and to the engines that read it through either.

4 takes its own default, without a word, for whatever 5 has saved under a new name. scripts/sweep_configs.py tries
every architecture that both know.
"""

import json
from typing import Any

from fsdpconv.model import families, rope
from fsdpconv.model.config import UNSET, Change, Config, FieldPath
from fsdpconv.model.rope import Fields

_TIE = "tie_word_embeddings"
_WITH_FURTHER_TIES = ("ForMaskedLM", "ForConditionalGeneration", "MTModel")
# By model type, a field that 4 rejects as 5 saves it, or takes in another sense, once it is set.
_READ_OTHERWISE = {
    **dict.fromkeys(
        ("conditional_detr", "dab-detr", "deformable_detr", "detr", "maskformer", "omdet-turbo", "table-transformer"),
        "backbone_config",
    ),
    **dict.fromkeys(("csm", "musicgen_decoder", "musicgen_melody_decoder"), _TIE),
    "dbrx": "attn_config",
    "gemma3_text": "use_bidirectional_attention",
    "lightglue": "keypoint_detector_config",
}
_WITHOUT_DEFAULTS = ("encoder-decoder", "speech-encoder-decoder", "vision-encoder-decoder", "musicgen")
# These need a `rope_scaling` in 4 even where it scales nothing, and rotate whole heads all the same.
_WHOLE_HEADS = ("mllama_text_model", "qwen2_vl_text", "qwen2_5_vl_text", "qwen3_vl_text", "qwen3_vl_moe_text")
# The field that lists the kinds of layer, in the models for which 4 has other words. 5 reads those too.
_LAYER_LISTS = {"granitemoehybrid": "layer_types", "zamba": "layers_block_type", "zamba2": "layers_block_type"}
_KINDS_IN_4 = {"linear_attention": "mamba", "full_attention": "attention"}


def restated(config: Config, *, is_tied: bool | None) -> Config:
    """With each setting in both forms. `is_tied` says whether the class ties its head, where that is known."""
    changed = config
    for path, section in config.sections():
        wanted = _in_both_forms(config, path) | _of_single_models(section)
        # 5 may tie a multimodal model's head by the top of its config. 4 goes by the language model's section.
        if path and path == config.text_path and is_tied is not None and _is_saved_by_5(config):
            wanted |= {_TIE: is_tied} if _taken_by_4(section, _TIE) not in (None, is_tied) else {}
        for name, value in wanted.items():
            if section.get(name) != value:
                changed = changed.with_field((*path, name), value, for_serving=True)
    return changed


def needed_changes(config: Config) -> list[Change]:
    """Those without which some reader would take another value."""

    def is_needed(change: Change) -> bool:
        *path, name = change.path
        if not change.for_serving or (change.old != UNSET and name != _TIE):
            return True
        if path and not _is_known_to_4(config) and "auto_map" not in config.fields:
            return False  # 4 knows this part, but cannot open the whole.
        if change.old != UNSET:
            return True
        default, value = _taken_by_4(config.section(tuple(path)) | {name: None}, name), json.loads(change.new)
        if name == rope.SCALING and default and value:
            default, value = rope.scaling_of(default), rope.scaling_of(value)
        return bool(default != value)

    return list(filter(is_needed, config.changes))


def lost_on_4(config: Config) -> list[str]:
    """The fields that change the outputs, and that 4 has no form for."""
    if not _is_known_to_4(config) or not _is_saved_by_5(config):
        return []
    lost = []
    for path, section in config.sections():
        only_in_5 = families.defaults_only_in_5(str(section.get("model_type")))
        names = [name for name, default in only_in_5.items() if _untagged(section.get(name, default)) != default]
        if config.model_type in ("paligemma", "colpali"):  # In 4, their own mask lets the prefix see itself.
            names = [name for name in names if name != "use_bidirectional_attention"]
        if section.get(name := _READ_OTHERWISE.get(str(section.get("model_type")), "")):
            names.append(name)
        if section.get(rope.PARAMETERS) and not _has_rope_in_4(section, config.rope(path)):
            names.append(rope.PARAMETERS)
        if _is_modernbert(section) and section.get("layer_types") and _global_every(section) is None:
            names.append("layer_types")
        if config.model_type.endswith("encoder-decoder") and path == ("decoder",) and section.get(_TIE) is False:
            names += [_TIE] if families.is_tied_by_default(str(section.get("model_type"))) else []  # As below.
        lost += [".".join((*path, name)) for name in names]

    # In T5's family, 4 scales the head's input just where the head is tied.
    if config.states_untied:
        lost = [name for name in lost if name != "scale_decoder_outputs"]
    # In encoders and encoder-decoders, 5 lets the flag untie more than the head: its bias, or the two embeddings.
    unties_more = config.class_name.endswith(_WITH_FURTHER_TIES) and not config.text_path
    is_run_untied = config.original.get(_TIE) is False and families.is_tied_by_default(config.model_type)
    if (unties_more and is_run_untied and not config.model_type.endswith("t5")) or (
        config.model_type == "mt5" and not config.states_untied
    ):
        lost.append(_TIE)
    return lost


def _is_known_to_4(config: Config) -> bool:
    """The survey has only the types that have a default config."""
    return families.is_known_to_4(config.model_type) or config.model_type.startswith(_WITHOUT_DEFAULTS)


def _is_saved_by_5(config: Config) -> bool:
    return not config.is_saved_by_4 and (config.stamp is not None or rope.PARAMETERS in config.text)


def _taken_by_4(section: Fields, name: str) -> Any:
    defaults = {"torch_dtype": "float32"} | families.defaults_in_4(str(section.get("model_type")))
    return defaults.get(name) if section.get(name) is None else section[name]


def _in_both_forms(config: Config, path: FieldPath) -> Fields:
    section = config.section(path)
    model_type = str(section.get("model_type"))
    is_known, defaults = families.is_known_to_4(model_type), families.defaults_in_4(model_type)
    # 4 writes and reads infinity bare.
    wanted = {name: _untagged(value) for name, value in section.items() if is_known and isinstance(value, list)}
    if dtype := section.get("dtype"):
        wanted["torch_dtype"] = dtype
    for new, old in families.names_in_4(model_type).items():
        if new in section and old not in section:  # If both are there, both releases take the old one.
            wanted[old] = section[new]
    if not section.get(rope.PARAMETERS):
        return wanted

    ropes = config.rope(path)
    if config.is_saved_by_4:
        wanted |= rope.in_form_of_5(section, ropes)
    # A model that 4 has no class for gains nothing, unless its own code reads the older form.
    if rope.FIELDS_OF_4 & (defaults | section).keys() or (not is_known and "auto_map" in config.fields):
        wanted |= rope.in_form_of_4(section, ropes)
    # Under plain RoPE, 5 ignores the rotated share for a model whose class has no such field. 4 would not.
    scaling = wanted.get(rope.SCALING)
    is_plain = not scaling or (model_type in _WHOLE_HEADS and rope.scaling_of(scaling)["rope_type"] == "default")
    if is_known and rope.PARTIAL not in defaults | section and is_plain:
        wanted.pop(rope.PARTIAL, None)
    return wanted


def _has_rope_in_4(section: Fields, ropes: dict[str, Fields]) -> bool:
    model_type = str(section.get("model_type"))
    if families.is_known_to_4(model_type) and not rope.FIELDS_OF_4 & families.defaults_in_4(model_type).keys():
        # Some vision towers have the base in their code.
        return all(each.get(rope.THETA) in (None, 10_000) for each in ropes.values())
    return rope.has_form_of_4(section, ropes) and rope.has_scaling_in_4(section, ropes)


def _of_single_models(section: Fields) -> Fields:
    name = _LAYER_LISTS.get(str(section.get("model_type")))
    if name and isinstance(kinds := section.get(name), list):
        return {name: [_KINDS_IN_4.get(str(kind), kind) for kind in kinds]}
    if _is_modernbert(section) and (every := _global_every(section)):
        return {"global_attn_every_n_layers": every}
    return {}


def _is_modernbert(section: Fields) -> bool:
    return section.get("model_type") == "modernbert"


def _global_every(section: Fields) -> int | None:
    """ModernBERT in 4 has full attention in every nth layer, and no list of layers."""
    kinds = section.get("layer_types")
    if not isinstance(kinds, list):
        return None
    full = [number for number, kind in enumerate(kinds) if kind == "full_attention"]
    stated = section.get("global_attn_every_n_layers", 3)
    candidates = [each for each in (stated, *full[1:2], len(kinds)) if type(each) is int and each > 0]
    return next((every for every in candidates if full == list(range(0, len(kinds), every))), None)


def _untagged(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    tags = {json.dumps({"__float__": word}): float(word) for word in ("Infinity", "-Infinity")}
    return [tags.get(json.dumps(item), item) if isinstance(item, dict) else item for item in value]
