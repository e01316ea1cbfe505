"""RoPE's settings in the two forms that a config may state them in.

transformers 5 has them all in `rope_parameters`, for some models once for each kind of layer. transformers 4 ignores
that, and has `rope_theta`, `rope_scaling` and a few fields of single models. Each function takes one section of a
config, such as its `text_config`.
"""

import math
from typing import Any, NamedTuple

Fields = dict[str, Any]

PARAMETERS, SCALING = "rope_parameters", "rope_scaling"
THETA, PARTIAL = "rope_theta", "partial_rotary_factor"
EVERY_LAYER, _FULL, _SLIDING = "", "full_attention", "sliding_attention"
ORIGINAL_LENGTH = "original_max_position_embeddings"


class _FormOf4(NamedTuple):
    thetas: dict[str, str] = {EVERY_LAYER: THETA}  # noqa: RUF012 - never changed
    """The field of the base, for each kind of layer."""
    scaled: tuple[str, ...] = (EVERY_LAYER,)
    """The kinds of layer that `rope_scaling` is for."""
    partial: str = PARTIAL
    scalings: tuple[str, ...] | None = None
    """The kinds of scaling that the model has, if not all."""
    exact_keys: tuple[str, ...] = ()
    """Where the config's class rejects a `rope_scaling` with any other than these and `type`."""
    needs_scaling: bool = False
    """Whether the model fails without a `rope_scaling`, even one that scales nothing."""


_FORMS = {
    **dict.fromkeys(
        ("gemma3_text", "gemma3n_text"), _FormOf4({_FULL: THETA, _SLIDING: "rope_local_base_freq"}, (_FULL,))
    ),
    "olmo3": _FormOf4({_FULL: THETA, _SLIDING: THETA}, (_FULL,)),
    **dict.fromkeys(
        ("modernbert", "modernbert-decoder"),
        _FormOf4({_FULL: "global_rope_theta", _SLIDING: "local_rope_theta"}, (_FULL, _SLIDING)),
    ),
    **dict.fromkeys(
        ("gpt_neox", "gpt_neox_japanese"), _FormOf4({EVERY_LAYER: "rotary_emb_base"}, partial="rotary_pct")
    ),
    **dict.fromkeys(("sam2_video", "edgetam_video"), _FormOf4({EVERY_LAYER: "memory_attention_rope_theta"})),
    **dict.fromkeys(
        ("phi3", "phi4_multimodal"), _FormOf4(scalings=("longrope",), exact_keys=("short_factor", "long_factor"))
    ),
    **dict.fromkeys(
        ("chameleon", "fuyu", "olmo", "olmo2"), _FormOf4(scalings=("linear", "dynamic"), exact_keys=("factor",))
    ),
    "llama4_text": _FormOf4(scalings=("llama3",)),
    "nemotron": _FormOf4(scalings=()),
    **dict.fromkeys(
        ("mllama_text_model", "qwen3_vl_text", "qwen3_vl_moe_text", "qwen3_omni_moe_text"), _FormOf4(needs_scaling=True)
    ),
}
FIELDS_OF_4 = {
    SCALING,
    *(name for form in (_FormOf4(), *_FORMS.values()) for name in (*form.thetas.values(), form.partial)),
}


def _form(section: Fields) -> _FormOf4:
    return _FORMS.get(str(section.get("model_type")), _FormOf4())


def name_in_4(section: Fields, name: str) -> str:
    """GPT-NeoX has its own for the usual ones."""
    form = _form(section)
    return {THETA: form.thetas.get(EVERY_LAYER, THETA), PARTIAL: form.partial}.get(name, name)


def _by_kind_of_layer(section: Fields) -> dict[str, Fields]:
    """What `rope_parameters` says."""
    stated = section.get(PARAMETERS)
    if not isinstance(stated, dict) or not stated:
        return {}
    nested = {kind: rope for kind, rope in stated.items() if isinstance(rope, dict)}
    return nested or dict.fromkeys(_form(section).thetas, stated)


def scaling_of(rope: Fields) -> Fields:
    """All but the base and the rotated share. Old configs have `type` for `rope_type`, and other words for none."""
    kind = rope.get("rope_type") or rope.get("type") or "default"
    rest = {key: value for key, value in rope.items() if key not in (THETA, PARTIAL, "rope_type", "type")}
    return {"rope_type": "default" if kind in ("mrope", "axial") else kind} | rest


def unscaled(rope: Fields) -> Fields:
    return {key: rope[key] for key in (THETA, PARTIAL) if key in rope}


def settings(section: Fields, *, by_4: bool) -> dict[str, Fields]:
    """For each kind of layer, in the form of `rope_parameters`, as one release reads the section.

    What the section leaves to the class's defaults is left out.
    """
    form, newer = _form(section), _by_kind_of_layer(section)
    scaling = section.get(SCALING) if isinstance(section.get(SCALING), dict) else None
    found = {}
    for kind in (newer or form.thetas) if EVERY_LAYER in form.thetas else form.thetas | newer:
        names = {THETA: form.thetas.get(kind, THETA), PARTIAL: form.partial}
        older = {key: section[name] for key, name in names.items() if section.get(name) is not None}
        rope = newer.get(kind, {})
        if by_4:  # It takes the class's default where its own field is absent, but no published model relies on that.
            stated = (scaling or {}) if kind in form.scaled else {}
            rope = (stated if SCALING in section else rope) | unscaled(rope) | older
        elif scaling and kind in form.scaled:
            # For all layers, `rope_scaling` replaces the parameters, base included. For one kind, it updates them.
            rope = older | (rope if kind else {}) | {"rope_type": scaling_of(scaling)["rope_type"]} | scaling
        else:
            rope = older | rope
        found[kind] = scaling_of(rope) | unscaled(rope)
    return found


def in_form_of_5(section: Fields, ropes: dict[str, Fields]) -> Fields:
    """The field that states these settings. It is spelled anew only if it says something else."""
    stated = _by_kind_of_layer(section)
    if ropes == settings({"model_type": section.get("model_type"), PARAMETERS: section.get(PARAMETERS)}, by_4=False):
        return {}
    if EVERY_LAYER in ropes or not stated:
        return {PARAMETERS: ropes.get(EVERY_LAYER, ropes)}
    others = {kind: rope for kind, rope in section[PARAMETERS].items() if rope is None}  # Layers without RoPE.
    return {PARAMETERS: ropes | others}


def in_form_of_4(section: Fields, ropes: dict[str, Fields]) -> Fields:
    """The fields that state these settings, as far as they can. None stands for one that is to go."""
    form = _form(section)
    if not ropes.keys() <= form.thetas.keys():
        return {}
    fields: Fields = {}
    for kind in reversed([kind for kind in form.thetas if kind in ropes]):  # Where two share a field, the first has it.
        names = {THETA: form.thetas[kind], PARTIAL: form.partial}
        fields |= {name: ropes[kind][key] for key, name in names.items() if key in ropes[kind]}
        # GPT-NeoX's config in 4 also saves the usual names, which win there.
        fields |= {key: ropes[kind][key] for key in names if key in ropes[kind] and key in section and not kind}
    scaling = scaling_of(ropes.get(form.scaled[0], {}))
    is_shared = all(scaling_of(ropes[kind]) == scaling for kind in form.scaled if kind in ropes)
    if not is_shared or (scaling == {"rope_type": "default"} and not form.needs_scaling):
        return fields | ({SCALING: None} if section.get(SCALING) else {})

    kind, length, longest = scaling["rope_type"], scaling.get(ORIGINAL_LENGTH), section.get("max_position_embeddings")
    if kind == "longrope":  # 4 reads this length beside `rope_scaling`, where 5 prefers it too.
        length = section.get(ORIGINAL_LENGTH) or length
        fields |= {ORIGINAL_LENGTH: length} if length else {}
    if (
        form.exact_keys
        and kind in (form.scalings or ())
        and scaling.keys() - {"rope_type", ORIGINAL_LENGTH} == set(form.exact_keys)
    ):
        return fields | {SCALING: {"type": kind} | {key: scaling[key] for key in form.exact_keys}}
    if kind == "longrope" and type(length) is int and type(longest) is int and length > 1:
        # 4 wants a factor, and then takes the ratio of the lengths for it.
        factor = scaling["factor"] = scaling.get("factor") or longest / length
        if isinstance(factor, int | float) and not math.isclose(factor, longest / length):
            scaling.setdefault("attention_factor", math.sqrt(1 + math.log(max(factor, 1)) / math.log(length)))
    if isinstance(stated := section.get(SCALING), dict) and scaling_of(stated) == scaling and THETA not in stated:
        return fields
    return fields | {SCALING: scaling | {"type": kind}}  # Models' own code often knows only `type`.


def has_form_of_4(section: Fields, ropes: dict[str, Fields]) -> bool:
    """Not if the kinds of layer differ in a way that 4 has no fields for."""
    if not ropes.keys() <= _form(section).thetas.keys():
        return False
    read = settings(section | in_form_of_4(section, ropes) | {PARAMETERS: None}, by_4=True)
    return all(rope.get(key) == read[kind].get(key) for kind, rope in ropes.items() for key in (THETA, "rope_type"))


def has_scaling_in_4(section: Fields, ropes: dict[str, Fields]) -> bool:
    known = _form(section).scalings
    return known is None or all(rope["rope_type"] in ("default", *known) for rope in ropes.values())
