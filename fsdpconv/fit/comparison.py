"""What a set of tensors lacks, has over, or has in other shapes than a class."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field

from fsdpconv.fit.spelling import Spelling
from fsdpconv.model import roles
from fsdpconv.tensors.lazy import Shape, Tensors, Unreadable


@dataclass
class Comparison:
    missing: list[str] = field(default_factory=list)
    """Parameters, under their names in memory, as are the next two."""
    left_out: list[str] = field(default_factory=list)
    """Parameters that are missing because the user left them out."""
    missing_buffers: list[str] = field(default_factory=list)
    conflicts: dict[str, Shape] = field(default_factory=dict)
    """By name in memory, the shape that was found."""
    leftover: list[str] = field(default_factory=list)
    """Under the names that they came with, as are the next."""
    tolerated: list[str] = field(default_factory=list)
    """Left over too, but known to be met in sound models of this class."""

    @property
    def is_another_model(self) -> bool:
        return bool(self.conflicts or (self.missing and self.leftover))

    @property
    def unplaced(self) -> int:
        """How many weights the class has no use for, whether it would say so or not."""
        return len(self.leftover) + sum(not roles.is_buffer(name) for name in self.tolerated)

    @property
    def faults(self) -> int:
        return len(self.missing) + len(self.missing_buffers) + len(self.conflicts) + len(self.leftover)


def compare(tensors: Tensors, spelling: Spelling, left_out: Collection[str], in_base: Collection[str]) -> Comparison:
    """`left_out` and `in_base` are names in memory: of what the user left out, and of the base model's tensors."""
    architecture, translation = spelling.vocabulary.architecture, spelling.in_memory
    result, present = Comparison(), set()
    ignored = re.compile("|".join(architecture.ignored) or "(?!)")
    unjoined, misfits = set(translation.incomplete), set(translation.misfits)
    for name, tensor in translation.tensors.items():
        parameter, sources = architecture.parameters.get(name), translation.sources_of(name)
        if sources[0] in misfits:
            result.conflicts[name] = tensor.shape
        elif parameter is None:
            is_usual = name in in_base or ignored.search(name) or roles.is_buffer(name)
            if sources[0] not in unjoined:  # What those are pieces of is missing.
                (result.tolerated if is_usual else result.leftover).extend(sources)
        elif parameter.admits(tensor.shape) or isinstance(tensors[sources[0]], Unreadable):
            present.add(name)
        # A stack that lacks its last experts is incomplete. Had the config too many, the router would show it.
        elif not (len(sources) > 1 and _is_short_stack(tensor.shape, parameter.outline().shape)):
            result.conflicts[name] = tensor.shape
    _find_missing(result, spelling, present | result.conflicts.keys(), left_out)
    return result


def _is_short_stack(found: Shape, wanted: Shape) -> bool:
    return found[1:] == wanted[1:] and found[:1] < wanted[:1]


def _find_missing(result: Comparison, spelling: Spelling, present: set[str], left_out: Collection[str]) -> None:
    architecture = spelling.vocabulary.architecture
    supplied = {architecture.ties.get(name, name) for name in present}
    absent = {n: p for n, p in architecture.parameters.items() if architecture.ties.get(n, n) not in supplied}
    modules_in_use = {p.needed_with for name, p in architecture.parameters.items() if name in present}
    for name, parameter in absent.items():
        if name in architecture.ties or (parameter.needed_with and parameter.needed_with not in modules_in_use):
            continue
        if name in left_out:
            result.left_out.append(name)
        else:
            (result.missing_buffers if parameter.is_buffer else result.missing).append(name)
