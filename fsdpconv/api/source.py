"""A checkpoint as it was stored: found, read, narrowed to one sub-tree, and with its flat parameters cut."""

import re
from collections.abc import Iterable
from functools import cached_property

from fsdpconv.api.options import Options, Sources, source_list
from fsdpconv.errors import AmbiguousError, Error, SourceError, UnsupportedError
from fsdpconv.flat import cutting, order
from fsdpconv.flat.layout import Entry, FlatLayout
from fsdpconv.flat.layout_sources import load_layout
from fsdpconv.flat.units import Unit, find_units, is_flat
from fsdpconv.model import side_files
from fsdpconv.model.base_model import BaseModel
from fsdpconv.model.config import Config
from fsdpconv.model.meta import build_model
from fsdpconv.notes import Notes
from fsdpconv.readers.checkpoint import dotted
from fsdpconv.readers.finding.locate import locate
from fsdpconv.readers.format import Candidate
from fsdpconv.readers.subtrees import Selection, select, select_weights
from fsdpconv.readers.wrappers import ddp_prefix, strip_wrappers, unwrapped
from fsdpconv.storage.base import Place, SourceFile
from fsdpconv.storage.open_files import OpenFiles
from fsdpconv.tensors.copies import mark_as_beside_shards
from fsdpconv.tensors.dtypes import F32
from fsdpconv.tensors.lazy import Tensors, Unreadable, spot_check
from fsdpconv.text import plural, some
from fsdpconv.transforms import hub_names


def _versions(files: Iterable[SourceFile]) -> list[str]:
    return sorted(repr(file.version) for file in files)


class Source:
    """Each step is worked out when it is first needed, so a job pays for, and is refused by, only what it uses."""

    def __init__(
        self, sources: Sources, options: Options, open_files: OpenFiles, notes: Notes, output: Place | None = None
    ) -> None:
        self.options, self.open_files, self.notes = options, open_files, notes
        self.candidate = locate([open_files.place(path) for path in source_list(sources)], notes, options.key, output)
        self.checkpoint = self.candidate.read(notes)
        # Of the checkpoint's files only: each machine has its own copy of the Hub cache, with its own timestamps.
        self.recipe: list[object] = [_versions(open_files.files)]
        """What decides the values, besides the options."""

    @cached_property
    def selection(self) -> Selection:
        return select(self.checkpoint, self.options.key, self.candidate, self.notes)

    @cached_property
    def base(self) -> BaseModel | None:
        return None if self.options.model is None else BaseModel(self.options.model, self.open_files)

    @cached_property
    def folders(self) -> list[side_files.Folder]:
        return side_files.search_path(self.candidate, self.base)

    @cached_property
    def config_and_home(self) -> tuple[Config, side_files.Folder] | None:
        return None if self.selection.is_training_state else side_files.find_config(self.folders, self.notes)

    @property
    def config(self) -> Config | None:
        return self.config_and_home[0] if self.config_and_home else None

    @cached_property
    def _unwrapped(self) -> Tensors:
        tensors = self.selection.named()
        if self.selection.is_training_state:
            return tensors
        self._account_for_values()
        if any(map(is_flat, tensors)):
            mark_as_beside_shards(tensors.values())
        return unwrapped(tensors)

    def _account_for_values(self) -> None:
        """Whatever is no tensor is left out, which must not hide a weight."""
        values = {
            dotted(path): value for path, value in self.selection.values.items() if "_extra_state" not in dotted(path)
        }
        among_weights = [name for name in values if re.search(r"(^|\.)(weight|bias)$", name)]
        if hidden := [
            name for name in among_weights if values[name].hides_tensors and name not in self.options.exclude
        ]:
            raise UnsupportedError(
                f"{hidden[0]} is a {getattr(values[hidden[0]].load(), 'kind', '?')}, not a tensor. "
                "Nothing is lost: save it as a plain tensor where that class is installed, or --exclude it by name."
            )
        if odd := [
            name for name, value in values.items() if name in among_weights or ("." in name and value.hides_tensors)
        ]:
            self.notes.warn(
                f"Left out {plural(len(odd), 'value')} among the weights that are not tensors: {some(odd)}."
            )

    @cached_property
    def units(self) -> dict[str, Unit]:
        return {} if self.selection.is_training_state else find_units(self._unwrapped, self.checkpoint)

    @cached_property
    def beside_units(self) -> Tensors:
        return {name: tensor for name, tensor in self._unwrapped.items() if name not in self.units}

    @cached_property
    def tensors(self) -> Tensors:
        """Under the names that the model had in training."""
        if self.checkpoint.problems:
            raise self.checkpoint.problems[0]
        if not self.units:
            return self._unwrapped
        spot_check(unit.flat for unit in self.units.values())
        entries = self.ordered_entries()
        self.recipe.append([tuple(entry) for entry in entries])
        tensors = cutting.cut(list(self.units.values()), entries, self.beside_units, self.layout.origin)
        self.notes.tell(f"Cut {plural(len(self.units), 'flat parameter')} by the layout from {self.layout.origin}.")
        if absent := [entry.name for entry in entries if entry.name not in tensors]:
            self.notes.warn(f"The layout has buffers that the checkpoint lacks: {some(absent)}.")
        return tensors

    @cached_property
    def layout(self) -> FlatLayout:
        if self.options.layout:
            return load_layout(self.options.layout, self.open_files)
        if self.config_and_home is None:
            raise AmbiguousError(
                f"{self.candidate} holds FSDP1 flat parameters, which store no names or shapes. Nothing is lost: "
                "name a Hugging Face model's folder or Hub id with --model, or describe any other with --layout "
                "(model.py:build, a state dict of the same model, or JSON)."
                if self.units
                else "There is no config.json to build the model from. Pass --model or --layout."
            )
        config, home = self.config_and_home
        model = build_model(config, home, trust_remote_code=self.options.trust_remote_code)
        return FlatLayout.of_module(model, f"config.json in {config.origin}")

    def published_entries(self) -> list[Entry]:
        """The layout under the names that checkpoints are published with, which transformers 4 also trained under."""
        absent = Error("A layout has no values.")
        entries = []
        for entry in self.layout.entries:
            tied_to = entry.tied_to and hub_names.published_name(entry.tied_to, self.config)
            parts = hub_names.quietly({entry.name: Unreadable(F32, entry.shape, absent)}, self.config)
            entries += [Entry(name, part.shape, entry.buffer, tied_to) for name, part in parts.items()]
        return entries

    def ordered_entries(self) -> list[Entry]:
        """The layout in the order in which FSDP flattened it."""
        prefix = ddp_prefix(self.selection.named())
        modules = [
            f"{strip_wrappers(module)}.".removeprefix(prefix).rstrip(".") for module in self.selection.module_order
        ]
        names = list(self.beside_units)
        entries = self.layout.entries
        fragmented = self.checkpoint.ordered and cutting.has_fragments(entries, self.beside_units)
        evidence = order.Evidence(list(dict.fromkeys(modules)), names if fragmented else [], names)
        config = None if self.options.layout else self.config
        spellings = [entries, self.published_entries()] if config else [entries]
        for spelling in spellings:
            if ordered := order.by_evidence(spelling, evidence, self.notes):
                return ordered
        if config is None:
            if evidence.modules or evidence.fragments:
                self.notes.warn(
                    "The layout names modules that the checkpoint does not list, so its order is taken on trust."
                )
            else:
                self.notes.tell("Parameter order: as the layout gives it; the checkpoint records none.")
            return entries
        if evidence.modules or evidence.fragments:
            raise AmbiguousError(
                f"The layout from {self.layout.origin} does not fit: the checkpoint lists other modules. The model "
                "was wrapped, adapted, or built by another transformers release. Describe it with --layout."
            )
        import transformers

        if "embed_out" in {unit.path for unit in self.units.values()}:
            entries = spellings[1]
        return order.by_release(entries, evidence, config, transformers.__version__, self.notes)

    @cached_property
    def _base_weights(self) -> Candidate | None:
        return self.base.weights() if self.base else None

    @cached_property
    def base_tensors(self) -> Tensors:
        """The weights of --model; empty if it has none. Only headers are read here."""
        found = self._base_weights
        if found is None:
            return {}
        checkpoint = found.read()
        if checkpoint.problems:
            raise checkpoint.problems[0]
        tensors = select_weights(checkpoint, found, Notes(quiet=True)).named()
        return hub_names.quietly(tensors, self.config)

    def required_base_tensors(self, purpose: str) -> Tensors:
        if not self.base_tensors:
            lacking = (
                f"--model {self.options.model} has no weights" if self.base else "name the base model with --model"
            )
            raise SourceError(f"{purpose} needs the base model's weights: {lacking}.")
        assert self.base is not None and self._base_weights is not None
        files = (place.open() for place in self._base_weights.files)
        self.recipe.append(self.base.folder.name if self.base.on_hub else _versions(files))  # A Hub commit, or dates.
        return self.base_tensors
