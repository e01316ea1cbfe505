"""Finds the order of parameters. Equal-sized ones swap without a trace, so the right total proves nothing."""

from collections.abc import Sequence
from dataclasses import dataclass

from fsdpconv.codes import Code
from fsdpconv.errors import AmbiguousError
from fsdpconv.flat.cutting import has_fragments
from fsdpconv.flat.layout import Entry, FlatLayout
from fsdpconv.flat.releases import by_release
from fsdpconv.matching.architecture import Architecture
from fsdpconv.model.config import Config
from fsdpconv.names.rules import Table
from fsdpconv.notes import Notes
from fsdpconv.readers.subtrees import Selection
from fsdpconv.readers.wrappers import ddp_prefix, strip_wrappers
from fsdpconv.tensors.dtypes import F32
from fsdpconv.tensors.lazy import MetaTensor, Tensors


@dataclass
class Evidence:
    modules: list[str]
    """Every module's path in registration order, from the state dict's `_metadata`."""
    fragments: list[str]
    """Every tensor's name in order, where use_orig_params=True left them beside the flat parameters."""

    def covers(self, entries: Sequence[Entry]) -> bool:
        """Whether the checkpoint knows every parameter by the name that the layout gives it."""
        parameters = [entry for entry in entries if not entry.buffer and not entry.tied_to]
        if self.fragments:
            return {entry.name for entry in parameters} <= set(self.fragments)
        modules = set(self.modules)
        # A module that held parameters of its own in the layout but had children in training is another module.
        parents = {module.rpartition(".")[0] for module in self.modules if module.rpartition(".")[2].isdigit()}
        fused = (entry for entry in parameters if len(entry.shape) == 3 and entry.module.endswith("experts"))
        return all(entry.module in modules for entry in parameters) and not any(e.module in parents for e in fused)


def _by_evidence(entries: list[Entry], evidence: Evidence, notes: Notes) -> list[Entry] | None:
    """The entries in the order that the checkpoint itself records, if it records one."""
    if not (evidence.fragments or evidence.modules) or not evidence.covers(entries):
        return None
    if evidence.fragments:
        source, places = "the use_orig_params names", {name: n for n, name in enumerate(evidence.fragments)}
        ordered = sorted(entries, key=lambda entry: places.get(entry.name, len(places)))
    else:
        source, places = "the state dict's _metadata", {name: n for n, name in enumerate(evidence.modules)}
        ordered = sorted(entries, key=lambda entry: places.get(entry.module, len(places)))
    moved = [old.name for old, new in zip(_parameters(entries), _parameters(ordered), strict=True) if old != new]
    difference = f", which differs from the layout's at {moved[0]}" if moved else ""
    notes.tell(f"Parameter order: from {source} in the checkpoint{difference}.")
    return ordered


def _parameters(entries: list[Entry]) -> list[Entry]:
    return [entry for entry in entries if not entry.buffer]


def gather_evidence(selection: Selection, entries: list[Entry], beside: Tensors, *, ordered: bool) -> Evidence:
    """`beside` are the tensors beside the flat parameters. Their order counts only if the format keeps it."""
    prefix = ddp_prefix(selection.named())
    modules = [f"{strip_wrappers(module)}.".removeprefix(prefix).rstrip(".") for module in selection.module_order]
    fragments = list(beside) if ordered and has_fragments(entries, beside) else []
    return Evidence(list(dict.fromkeys(modules)), fragments)


def _as_published(layout: FlatLayout, architecture: Architecture) -> list[Entry]:
    """A layout that transformers 5 built, under the published names, which transformers 4 also trained under."""
    table = Table(architecture.rules)
    meta_tensors: Tensors = {entry.name: MetaTensor(F32, entry.shape) for entry in layout.entries}
    translation, entries = table.translate(meta_tensors), {entry.name: entry for entry in layout.entries}
    first_names = {translation.sources_of(name)[0]: name for name in reversed(translation.tensors)}
    published = []
    for name, tensor in translation.tensors.items():
        entry = entries[translation.sources_of(name)[0]]
        published.append(Entry(name, tensor.shape, entry.buffer, entry.tied_to and first_names.get(entry.tied_to)))
    return published


def order_given_layout(layout: FlatLayout, evidence: Evidence, notes: Notes) -> list[Entry]:
    """The entries of the user's --layout, in the order in which FSDP flattened them."""
    if ordered := _by_evidence(layout.entries, evidence, notes):
        return ordered
    if evidence.modules or evidence.fragments:
        notes.report(
            Code.TRUSTED_LAYOUT,
            "The layout names modules that the checkpoint does not list, so its order is taken on trust.",
        )
    else:
        notes.tell("Parameter order: as the layout gives it; the checkpoint records none.")
    return layout.entries


def order_built_layout(
    layout: FlatLayout, evidence: Evidence, config: Config, stored: Sequence[str], notes: Notes
) -> list[Entry]:
    """The same for a layout that the installed transformers built. `stored` is every name in the checkpoint."""
    import transformers

    published = _as_published(layout, layout.architecture) if layout.architecture else layout.entries
    for spelling in (layout.entries, published):
        if ordered := _by_evidence(spelling, evidence, notes):
            return ordered
    if evidence.modules or evidence.fragments:
        raise AmbiguousError(
            f"The layout from {layout.origin} does not fit: the checkpoint lists other modules. The model "
            "was wrapped, adapted, or built by another transformers release. Describe it with --layout."
        )
    # GPT-NeoX's head was renamed in transformers 5, and shows by its old name where it is a unit of its own.
    has_old_head = any(name.startswith("embed_out.") for name in stored)
    entries = published if has_old_head else layout.entries
    return by_release(entries, stored, config, transformers.__version__, notes)
