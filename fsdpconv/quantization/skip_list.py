"""Compares a model's tensors with the config's list of the layers that are not quantized. Loaders go by that list."""

import re
from collections.abc import Callable, Iterable
from itertools import accumulate

from fsdpconv.model import roles
from fsdpconv.quantization import block_fp8, compressed_tensors
from fsdpconv.quantization.dequantized import Dequantized, Settings
from fsdpconv.regexes import regex
from fsdpconv.tensors.lazy import Tensors

# Every loader takes these for quantized unless they are listed.
_LINEAR = regex(r"layers\.[0-9]+\.(self_attn\.[qkvo]|mlp\.(gate|up|down))_proj$")
_NAME = regex(r"[\w.]+")
_MOST_PATTERNS = 200


def contradictions(values: Tensors, settings: Settings, layers: int) -> tuple[list[str], list[str]]:
    """The modules that hold codes and are listed, and those that are plain and are not.

    Loaders read an entry in several ways, so only what is wrong in all of them counts.
    """
    method = settings.get("quant_method")
    is_fp8 = method == block_fp8.METHOD
    stated = settings.get("modules_to_not_convert") or settings.get("ignored_layers") if is_fp8 else None
    entries = stated or settings.get("ignore") or []
    if method not in (block_fp8.METHOD, compressed_tensors.METHOD) or not isinstance(entries, list):
        return [], []
    names = {entry for entry in map(str, entries) if _NAME.fullmatch(entry)}
    matches = _patterns(entry.removeprefix("re:") for entry in map(str, entries) if entry not in names)
    if matches is None:
        return [], []

    weights = {name.removesuffix(".weight"): tensor for name, tensor in values.items() if name.endswith(".weight")}
    coded = [module for module, tensor in weights.items() if isinstance(tensor, Dequantized)]
    listed = [module for module in coded if matches(module) or not names.isdisjoint(_within(module, is_fp8))]
    if not coded or not (is_fp8 or _targets_all(settings)):
        return listed, []
    unlisted = []
    for module in weights.keys() - set(coded):
        layer = _LINEAR.search(module) if (roles.layer_of(module) or 0) < layers else None
        is_linear = layer and roles.is_language_part(module)
        if (is_linear or (module == "lm_head" and not is_fp8)) and not matches(module):
            tail = module[layer.start() :] if layer else module  # The list may have another prefix.
            if not any(name in module or name.endswith(tuple(_within(tail, True))) for name in names):
                unlisted.append(module)
    return listed, sorted(unlisted)


def _within(module: str, with_parents: bool) -> list[str]:
    return list(accumulate(module.split("."), "{}.{}".format)) if with_parents else [module]


def _targets_all(settings: Settings) -> bool:
    return any(
        group.get("weights") and group.get("targets") == ["Linear"] for group in settings["config_groups"].values()
    )


def _patterns(texts: Iterable[str]) -> Callable[[str], bool] | None:
    """None if one is malformed, or is of a kind that can take very long to match."""
    texts = list(texts)
    if len(texts) > _MOST_PATTERNS or any(
        re.search(r"\)[*+{]", text) or len(re.findall(r"[*+?{]", text)) > 3 for text in texts
    ):
        return None
    try:
        patterns = [re.compile(rf"(?:{text})(?:(?<=\.)|(?=\.|$))") for text in texts]
    except re.error:
        return None
    return lambda module: any(pattern.match(module) for pattern in patterns)
