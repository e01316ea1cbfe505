"""Names and shapes against the model, as findings."""

from collections.abc import Iterator

from fsdpconv.checks.finding import Finding
from fsdpconv.fit import verdict
from fsdpconv.fit.architecture import Architecture, Parameter
from fsdpconv.fit.fit import Fit
from fsdpconv.flat.layout import FlatLayout
from fsdpconv.model.config import Config
from fsdpconv.text import some


def check_structure(fit: Fit, given: Config | None) -> Iterator[Finding]:
    """`given` is the config before it was made to fit."""
    found = fit.comparison
    if message := verdict.missing_message(fit):
        first = verdict.published_names(fit, found.missing + found.missing_buffers)[0]
        yield Finding("damage" if found.missing else "note", "missing", first, message)
    if left_out := verdict.published_names(fit, found.left_out):
        yield Finding("note", "missing", left_out[0], f"The selection leaves out {some(left_out)}.")
    if found.leftover:
        message = f"{fit.architecture.name} does not use {some(found.leftover)}."
        yield Finding("note", "unexpected", found.leftover[0], message)
    for name, conflict in verdict.describe_conflicts(fit).items():
        cause = "Either the config is another model's, or one rank's shard was saved as if whole."
        yield Finding("damage", "shape", name, f"{conflict}. {cause}")
    old, new = given and given.number("vocab_size"), fit.config.number("vocab_size")
    if old and new != old:
        message = f"The vocabulary was resized from {old:,} to {new:,}."
        yield Finding("note", "resized-vocabulary", fit.architecture.embedding, message)


class LayoutAuthority:
    """The model that --layout describes."""

    def __init__(self, layout: FlatLayout) -> None:
        self._layout = layout

    def classes(self, config: Config) -> list[str]:
        return ["the model of the layout"]

    def describe(self, name: str, config: Config) -> Architecture:
        entries = self._layout.entries
        parameters = {entry.name: Parameter(entry.shape, entry.buffer) for entry in entries}
        ties = {entry.name: entry.tied_to for entry in entries if entry.tied_to}
        return Architecture(name, f"the layout {self._layout.origin}", parameters, ties=ties)
