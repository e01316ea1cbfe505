"""What transformers 5's save_pretrained does to each tensor of a built model, as rules of ours.

It is run on meta tensors to learn the names. Its operations are known by their class names, and a rule is kept only if
it gives the same names and shapes.
"""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fsdpconv.matching.forms import TOWER_LEVELS
from fsdpconv.names import ops
from fsdpconv.names.rules import Rule, Table
from fsdpconv.tensors.dtypes import F32
from fsdpconv.tensors.lazy import MetaTensor

_SERIES = "{series}"


@dataclass
class Conversions:
    rules: list[Rule] = field(default_factory=list)
    variants: list[Rule] = field(default_factory=list)
    scopes: dict[str, str] = field(default_factory=dict)
    """Each sub-model's prefix in memory, and its published one."""
    unpublishable: list[str] = field(default_factory=list)


class _Batch(NamedTuple):
    """Tensors that one of transformers' converters takes together."""

    converter: Any
    tensors: dict[str, Any]
    config: Any


def observe_conversions(model: Any, state: dict[str, Any]) -> Conversions:
    found = _own_conversions(model, state)
    published = {rule.before[0]: rule.after[0] for rule in found.rules}
    for prefix, module in model.named_modules():
        if prefix and hasattr(module, "base_model_prefix") and not re.search(r"\.[0-9]+(\.|$)", prefix):
            inner_state = {
                name.removeprefix(f"{prefix}."): state[name] for name in state if name.startswith(f"{prefix}.")
            }
            inner = {rule.before[0]: rule.after[0] for rule in _own_conversions(module, inner_state).rules}
            prefixes = {
                published.get(f"{prefix}.{name}", f"{prefix}.{name}").removesuffix(f".{inner.get(name, name)}")
                for name in inner_state
            }
            if len(prefixes) == 1 and len(inner_state) > 1:
                found.scopes[prefix] = prefixes.pop()
    return found


def _own_conversions(model: Any, state: dict[str, Any]) -> Conversions:
    try:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter, apply_converters, revert_weight_conversion
    except ImportError:  # transformers 4 has one set of names.
        return Conversions()
    transforms = get_model_conversion_mapping(model, add_legacy=False)
    converters = [each.reverse_transform() for each in reversed(transforms) if isinstance(each, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    plain, batches = {}, defaultdict[tuple[str, Any], dict[int, str]](dict)
    for name, tensor in state.items():
        target, pattern = apply_converters(name, converters)
        if pattern is None:
            plain[name] = tensor.detach()  # A new object for each name, by which it is known afterwards.
        else:
            batches[target, by_pattern[pattern]][by_pattern[pattern].source_patterns.index(pattern)] = name
    found = Conversions()
    new_names = {id(tensor): name for name, tensor in revert_weight_conversion(model, dict(plain)).items()}
    rules = [Rule((name,), (new_names.get(id(tensor), name),)) for name, tensor in plain.items()]
    for (_, converter), slots in batches.items():
        batch = _Batch(converter, {slots[slot]: state[slots[slot]].detach() for slot in sorted(slots)}, model.config)
        if rule := _rule_for(batch, lambda tensors: revert_weight_conversion(model, dict(tensors))):
            rules.append(rule)
            found.variants += _variants(rule, converter)
        else:
            found.unpublishable += batch.tensors
    towers = _towers(model, transforms)
    found.rules = [
        rule for rule in (_with_level(rule, towers) for rule in rules) if rule.before != rule.after or rule.ops
    ]
    return found


def _towers(model: Any, transforms: list[Any]) -> dict[str, str]:
    """The level that each tower lacks, by the start of its tensors' names."""
    modules, towers = dict(model.named_modules()), {}
    for transform in transforms:
        level = getattr(transform, "prefix_to_remove", None)
        if level in TOWER_LEVELS:
            scopes = [transform.scope_prefix, transform.model_prefix]
            for steps in ([transform.base_model_prefix, *scopes], scopes):
                prefix = ".".join(step for step in steps if step)
                if prefix in modules and not hasattr(modules[prefix], level):
                    if not _is_the_level_itself(prefix, level, modules):
                        towers[f"{prefix}." if prefix else ""] = level
                    break
    return towers


def _is_the_level_itself(prefix: str, level: str, modules: dict[str, Any]) -> bool:
    """A tower that is held under the level's own name has it already, except where transformers 4 had it twice."""
    return prefix.rpartition(".")[2] == level and not modules[""].config.model_type.startswith("deepseek_vl")


def _with_level(rule: Rule, towers: dict[str, str]) -> Rule:
    for prefix, level in towers.items():
        inside = rule.before[0].removeprefix(prefix)
        if rule.before[0].startswith(prefix) and len(rule.after) == 1 and f".{rule.after[0]}".endswith(f".{inside}"):
            return rule._replace(after=(f"{rule.after[0].removesuffix(inside)}{level}.{inside}",))
    return rule


def _rule_for(batch: _Batch, revert: Callable[[dict[str, Any]], dict[str, Any]]) -> Rule | None:
    try:
        shapes = {name: tuple(tensor.shape) for name, tensor in revert(batch.tensors).items()}
        operations = tuple(
            op for step in batch.converter.operations for op in _OPERATIONS[type(step).__name__](step, batch)
        )
    except Exception:  # An operation that we do not know, or one that needs values.
        return None
    names = list(shapes)
    if any(isinstance(op, ops.Unstack | ops.Chunk) for op in operations):
        length = len(names) // len(batch.converter.target_patterns)
        names = [_as_series(names[first : first + length]) for first in range(0, len(names), length)]
    rule = Rule(tuple(batch.tensors), tuple(names), operations)
    ours = Table([rule]).translate(
        {name: MetaTensor(F32, tuple(tensor.shape)) for name, tensor in batch.tensors.items()}
    )
    return rule if {name: tensor.shape for name, tensor in ours.tensors.items()} == shapes else None


def _as_series(names: list[str]) -> str:
    """The first of some names, with a gap for the number that they differ in."""
    steps, last = names[0].split("."), names[-1].split(".")
    numbered = [index for index, step in enumerate(steps) if step.endswith("0")]
    index = next((index for index in numbered if steps[index] != last[index]), numbered[-1])
    steps[index] = steps[index].removesuffix("0") + _SERIES
    return ".".join(steps)


def _variants(rule: Rule, converter: Any) -> list[Rule]:
    """from_pretrained turns some tensors only if their shape calls for it."""
    optional = [step for step in converter.operations if getattr(step, "check_dims", False)]
    return [rule._replace(ops=(*rule.ops, ops.Transpose(step.dim0, step.dim1))) for step in optional]


def _chunk(step: Any, batch: _Batch) -> list[ops.Op]:
    if step.num_shards_attribute:
        return [ops.Chunk(step.dim, getattr(batch.config.get_text_config(), step.num_shards_attribute))]
    return [ops.Split(step.dim, (1,) * len(batch.converter.target_patterns))]


def _concatenate(step: Any, batch: _Batch) -> list[ops.Op]:
    sizes = [tensor.shape[step.dim] for tensor in batch.tensors.values()]
    return [ops.Join(step.dim, tuple(size // math.gcd(*sizes) for size in sizes))]


def _rope(step: Any, batch: _Batch) -> list[ops.Op]:
    config = getattr(batch.config, step.subconfig_key or "", batch.config)
    wanted, patterns = step.permute_layer_names, batch.converter.source_patterns
    slots = [slot for slot, pattern in enumerate(patterns) if wanted is None or any(name in pattern for name in wanted)]
    return [ops.Permute(getattr(config, "num_attention_heads", 1), 0, step.inverse, tuple(slots))]


def _text_and_vision_experts(step: Any, batch: _Batch) -> list[ops.Op]:
    count = len(batch.converter.target_patterns)
    split = [ops.Split(step.concat_dim, (1,) * count)] if count > 1 else []
    return [ops.Join(step.stack_dim), ops.Unstack(step.stack_dim), *(op._replace(axis=op.axis - 1) for op in split)]


def _pad_vocabulary(step: Any, batch: _Batch) -> list[ops.Op]:
    config = batch.config.get_text_config()
    return [ops.Pad(config.unpadded_vocab_size or config.vocab_size, config.vocab_size)]


_OPERATIONS: dict[str, Callable[[Any, _Batch], list[ops.Op]]] = {
    "Chunk": _chunk,
    "Concatenate": _concatenate,
    "SplitModulelist": lambda step, batch: [ops.Unstack(step.dim)],
    "Transpose": lambda step, batch: [] if step.check_dims else [ops.Transpose(step.dim0, step.dim1)],
    "Interleave": lambda step, batch: [ops.Permute(1, step.dim, step.inverse)],
    "PermuteForRope": _rope,
    "LinearToConv3d": lambda step, batch: [ops.Unfold(1, (step.in_channels, *step.kernel_size))],
    "ErnieSplitAndDecoupleTextVisionExperts": _text_and_vision_experts,
    "Inkling2UnpadVocab": _pad_vocabulary,
    "Inkling2LoopDequantizeExperts": lambda step, batch: [],  # It leaves plain weights alone.
}
