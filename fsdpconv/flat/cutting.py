"""Cuts flat parameters into the named ones of a layout, and proves that the layout fits."""

import struct
from collections.abc import Container, Iterable
from typing import NamedTuple

from fsdpconv.codes import Code
from fsdpconv.errors import AmbiguousError, DamagedError
from fsdpconv.flat.layout import Entry
from fsdpconv.flat.units import Unit
from fsdpconv.readers.slices import SAVE_PROPERLY
from fsdpconv.tensors.copies import Copies, copies_of
from fsdpconv.tensors.dtypes import BF16, F16, F32, F64
from fsdpconv.tensors.lazy import LazyTensor, Tensors
from fsdpconv.tensors.views import Slice

# From torch 2.1, use_orig_params=True starts each parameter on 16 bytes of the compute dtype, and fills with 42.
ALIGNMENTS = (1, 4, 8, 2, 16)
_FILLER = {
    F64: struct.pack("<d", 42),
    F32: struct.pack("<f", 42),
    F16: struct.pack("<e", 42),
    BF16: struct.pack("<f", 42)[2:],
}


class _Placement(NamedTuple):
    starts: dict[str, int]
    filler: int
    """How many elements were found to be filler where this reading expects it."""


def has_fragments(entries: Iterable[Entry], stored: Tensors) -> bool:
    """Whether named tensors beside the flat ones are the 1-D pieces that use_orig_params=True leaves."""
    return any(entry.name in stored and _is_fragment(entry, stored[entry.name]) for entry in entries)


def _is_fragment(entry: Entry, tensor: LazyTensor) -> bool:
    shapes = [copy.shape for _, copy in copies_of(tensor)]
    return (
        not entry.buffer and any(shape != entry.shape for shape in shapes) and all(len(shape) == 1 for shape in shapes)
    )


def owner_of(name: str, paths: Container[str]) -> str | None:
    """The unit with the longest path that leads to `name`."""
    while name:
        name = name.rpartition(".")[0]
        if name in paths:
            return name
    return None


class _Sorted(NamedTuple):
    """Where each parameter of a layout is to be found."""

    whole: Tensors
    """Stored by name, beside the units."""
    doubtful: Tensors
    """Vectors that are stored by name, and may be in a unit too."""
    members: dict[str, list[Entry]]
    """By the path of the unit that must hold them."""
    orphans: list[Entry]


def _sort_entries(units: list[Unit], entries: list[Entry], stored: Tensors) -> _Sorted:
    found = _Sorted(dict(stored), {}, {unit.path: [] for unit in units}, [])
    for entry in entries:
        if entry.buffer:
            continue
        tensor = stored.get(entry.name)
        if tensor is not None and not _is_fragment(entry, tensor):
            # A vector that lay wholly on the one rank whose copy we have looks like an ignored module's.
            if len(entry.shape) != 1 or isinstance(tensor, Copies):
                continue
            found.doubtful[entry.name] = tensor
        else:
            found.whole.pop(entry.name, None)
        owner = owner_of(entry.name, found.members)
        (found.orphans if owner is None else found.members[owner]).append(entry)
    return found


def cut(units: list[Unit], entries: list[Entry], stored: Tensors, origin: str) -> Tensors:
    """Every tensor of the model, from the units and the tensors `stored` by name beside them."""
    result, doubtful, members, orphans = _sort_entries(units, entries, stored)
    ties = {entry.name: entry.tied_to or entry.name for entry in entries}
    for unit in sorted(units, key=lambda unit: -len(unit.path)):
        elsewhere = {ties[name] for name in result if name in ties and name not in doubtful}
        named = _cut_unit(unit, members[unit.path], elsewhere, doubtful)
        if named is None:
            raise _mismatch(unit, units, members, origin)
        result |= named
    found = {ties[name]: tensor for name, tensor in reversed(result.items()) if name in ties}
    for entry in entries:
        if entry.name not in result and ties[entry.name] in found:
            result[entry.name] = found[ties[entry.name]]
    if lost := [entry.name for entry in orphans if entry.name not in result]:
        raise DamagedError(f"The layout from {origin} has {lost[0]}, which no flat parameter of the checkpoint holds.")
    return {entry.name: result[entry.name] for entry in entries if entry.name in result} | result


def _distinct(entries: list[Entry], skipped: set[str]) -> list[Entry]:
    """A tied parameter is stored once in a unit, at its first name."""
    firsts: dict[str, Entry] = {}
    for entry in entries:
        firsts.setdefault(entry.tied_to or entry.name, entry)
    return [entry for tie, entry in firsts.items() if tie not in skipped]


def _cut_unit(unit: Unit, entries: list[Entry], elsewhere: set[str], doubtful: Tensors) -> Tensors | None:
    """Try each way in which FSDP may have laid out the entries, and take the one that the filler bears out."""
    surely = [entry for entry in entries if entry.name not in doubtful]
    # A parameter tied across units is stored in each, unless FSDP saw that an inner unit had already taken it.
    readings = {tuple(_distinct(members, skipped)) for members in (entries, surely) for skipped in (set(), elsewhere)}
    placements = [
        placement
        for reading in readings
        for alignment in ALIGNMENTS
        if (placement := _place(unit, reading, alignment, doubtful))
    ]
    if not placements:
        return None
    best = max(placements, key=lambda placement: (placement.filler, len(placement.starts)))
    if any(
        (placement.filler, len(placement.starts)) == (best.filler, len(best.starts)) and placement != best
        for placement in placements
    ):
        raise AmbiguousError(f"The layout fits {unit.title} in two ways. Mark its ties and buffers in a JSON --layout.")
    slices = {
        entry.tied_to or entry.name: Slice(unit.flat, best.starts[entry.name], entry.shape)
        for entry in entries
        if entry.name in best.starts
    }
    return {e.name: slices[e.tied_to or e.name] for e in entries if (e.tied_to or e.name) in slices}


def _place(unit: Unit, entries: Iterable[Entry], alignment: int, doubtful: Tensors) -> _Placement | None:
    flat, starts, gaps, position = unit.flat, {}, [], 0
    for entry in entries:
        start = position + -position % alignment
        within = start + entry.numel <= flat.numel
        if entry.name in doubtful and not (within and flat.read(start, entry.numel) == doubtful[entry.name].read()):
            continue
        gaps.append((position, start - position))
        starts[entry.name], position = start, start + entry.numel
    # Without sharding, every rank saves the whole flat parameter.
    unsharded = unit.plain and position * unit.shards == flat.numel and _repeats(unit)
    spare = 0 if unsharded else flat.numel - position
    if not 0 <= spare < unit.shards:
        return None
    if not (unit.plain and not any(flat.read(position, spare))):
        if spare and alignment == 1:  # Filler at the end comes only with alignment.
            return None
        gaps.append((position, spare))
    filler = _FILLER.get(flat.dtype, b"")
    if any(flat.read(start, count) != filler * count for start, count in gaps if count):
        return None
    return _Placement(starts, sum(count for _, count in gaps))


def _repeats(unit: Unit) -> bool:
    length = unit.flat.numel // unit.shards
    probe = min(length, 1 << 16)
    return unit.shards > 1 and all(
        unit.flat.read(0, probe) == unit.flat.read(n * length, probe) for n in range(1, unit.shards)
    )


def _mismatch(unit: Unit, units: list[Unit], members: dict[str, list[Entry]], origin: str) -> DamagedError:
    totals = {u.path: sum(entry.numel for entry in _distinct(members[u.path], set())) for u in units}
    expected, found = totals[unit.path], unit.flat.numel
    counts = f"{unit.title} holds {found:,} elements, and the layout from {origin} gives it {expected:,}"
    if unit.plain and expected > found > 0:
        world = -(-expected // (found // unit.shards))
        if all(-(-totals[u.path] // world) == u.flat.numel // u.shards for u in units):
            return DamagedError(
                f"The checkpoint is incomplete: {counts}. That is {unit.shards} of {world} ranks' slices "
                f"({unit.shards / world:.1%}); the others are missing. If only these ranks saved, the rest is lost. "
                f"{SAVE_PROPERLY} If every rank's file is here, the layout is wrong.",
                Code.INCOMPLETE,
            )
    spare = found - expected
    padding = (
        f" The {spare:,} left over are not padding." if 0 < spare < unit.shards + 16 * len(members[unit.path]) else ""
    )
    return DamagedError(
        f"The layout does not fit the checkpoint: {counts}.{padding} It must describe the model exactly as it was "
        "trained, with any added tokens, heads or adapters. `inspect --save-layout` writes it out to be corrected, "
        "and then given as --layout."
    )
