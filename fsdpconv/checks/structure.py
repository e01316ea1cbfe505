"""Names and shapes against the model that the config or layout describes."""

from collections.abc import Iterator

from fsdpconv.checks.finding import Finding
from fsdpconv.flat.layout import Entry
from fsdpconv.model import roles
from fsdpconv.tensors.lazy import Tensors
from fsdpconv.text import plural, some


def check_structure(tensors: Tensors, entries: list[Entry], origin: str, *, partial: bool) -> Iterator[Finding]:
    """With `partial`, absent tensors are expected: the user selected some, or the names cannot be matched for sure."""
    present = {entry.tied_to or entry.name for entry in entries if entry.name in tensors}
    absent = [entry.name for entry in entries if not entry.buffer and (entry.tied_to or entry.name) not in present]
    if absent:
        yield Finding(
            "note" if partial else "damage",
            "missing",
            absent[0],
            f"The model from {origin} has {plural(len(absent), 'parameter')} that the checkpoint lacks, and would "
            f"load as random: {some(absent)}. If they were frozen and not saved, convert with --fill-missing.",
        )
    known = {entry.name for entry in entries}
    if extra := [name for name in tensors if name not in known and not roles.is_buffer(name)]:
        message = f"The model from {origin} does not use {plural(len(extra), 'tensor')}: {some(extra)}."
        yield Finding("note", "unexpected", extra[0], message)
    for entry in entries:
        if entry.name in tensors and tensors[entry.name].shape != entry.shape:
            yield from _other_shape(entry, tensors, entries, origin)


def _other_shape(entry: Entry, tensors: Tensors, entries: list[Entry], origin: str) -> Iterator[Finding]:
    shape, embedding = tensors[entry.name].shape, roles.main_embedding(tensors)
    sizes = f"Its shape is {list(shape)}, and the model from {origin} has {list(entry.shape)}"
    resizes = {(other.shape[:1], tensors[other.name].shape[:1]) for other in entries if other.name == embedding}
    of_vocabulary = entry.name == embedding or roles.is_head(entry.name) or entry.name.endswith(".bias")
    if not (of_vocabulary and (entry.shape[:1], shape[:1]) in resizes and shape[1:] == entry.shape[1:]):
        cause = "Either the config is another model's, or one rank's shard was saved as if whole."
        yield Finding("note" if entry.buffer else "damage", "shape", entry.name, f"{sizes}. {cause}")
    elif entry.name == embedding:
        yield Finding("note", "resized-vocabulary", entry.name, f"{sizes}: the vocabulary was resized.")
