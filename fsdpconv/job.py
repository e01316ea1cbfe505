"""What stays the same through a job's stages: the options, and the checkpoint and base model that they name."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from fsdpconv.codes import Code
from fsdpconv.errors import Error, SourceError, UsageError
from fsdpconv.flat.layout import FlatLayout
from fsdpconv.flat.layout_sources import load_layout
from fsdpconv.flat.units import Unit, find_units
from fsdpconv.matching.matcher import Matcher
from fsdpconv.matching.sources import BaseHeaders, InstalledTransformers
from fsdpconv.model import diffusers
from fsdpconv.model.assets.tokenizer import token_count, tokenizer_home
from fsdpconv.model.base_model import BaseModel, find_base, source_place
from fsdpconv.model.config import Config
from fsdpconv.model.folders import Folder, find_config, home_of, search_path
from fsdpconv.names.saved_files import SavedFiles
from fsdpconv.notes import Notes
from fsdpconv.options import Options, Sources, source_list
from fsdpconv.quantization.dequantized import Dequantized
from fsdpconv.quantization.detection import quantized_modules
from fsdpconv.quantization.methods import dequantize_if_known
from fsdpconv.readers.checkpoint import Checkpoint
from fsdpconv.readers.finding.locate import locate
from fsdpconv.readers.finding.runs import Entry
from fsdpconv.readers.finding.steps import Run, chosen_step
from fsdpconv.readers.format import Candidate
from fsdpconv.readers.subtrees import Selection, select
from fsdpconv.readers.wrappers import unwrapped
from fsdpconv.storage.base import Place
from fsdpconv.storage.open_files import OpenFiles
from fsdpconv.tensors.copies import mark_as_beside_shards
from fsdpconv.tensors.lazy import Tensors


@dataclass(frozen=True)
class Job:
    options: Options
    open_files: OpenFiles
    notes: Notes
    candidate: Candidate
    checkpoint: Checkpoint
    versions: tuple[str, ...]
    """Of the checkpoint's files only: each machine has its own copy of the Hub cache, with its own timestamps."""
    run_folders: tuple[Place, ...] = ()
    """For a step of a run: the folders above it, up to the run's own."""
    reads_weights: bool = True
    """False for a job that must decide what it can from metadata and headers alone."""
    will_copy: bool = False
    """Whether every tensor is sure to be read, so that damage cannot go unseen."""
    probes_everywhere: bool = False
    """Whether every layer is searched for damage that would be in all of them."""

    @cached_property
    def selection(self) -> Selection:
        """The sub-tree of the checkpoint that --key names, or else its weights."""
        return select(self.checkpoint, self.options.key, self.candidate, self.notes)

    @cached_property
    def flat_units(self) -> Mapping[str, Unit]:
        """FSDP1's flat parameters, by their names in `stored_tensors`."""
        return {} if self.selection.is_training_state else find_units(self._unwrapped, self.checkpoint)

    @cached_property
    def stored_tensors(self) -> Tensors:
        """Those of the selection, without wrappers' names and with each flat parameter's slices joined."""
        if not self.flat_units:
            return self._unwrapped
        mark_as_beside_shards(self._unwrapped.values())
        return self._unwrapped | {name: unit.flat for name, unit in self.flat_units.items()}

    @cached_property
    def beside_units(self) -> Tensors:
        """The stored tensors that are no flat parameters."""
        return {name: tensor for name, tensor in self.stored_tensors.items() if name not in self.flat_units}

    @cached_property
    def _unwrapped(self) -> Tensors:
        named = self.selection.named()
        return named if self.selection.is_training_state else unwrapped(named)

    @cached_property
    def given_layout(self) -> FlatLayout | None:
        """What --layout names."""
        return load_layout(self.options.layout, self.open_files) if self.options.layout else None

    @cached_property
    def base(self) -> BaseModel | None:
        """Not looked up until a stage needs it, since that may take the network."""
        if self.options.model is None:
            return None
        base = find_base(self.options.model, self.open_files)
        if diffusers.is_pipeline(base.folder):
            base = diffusers.component_for(base, self.selection.named())
            self.notes.tell(
                f"The checkpoint is of the pipeline's {base.subfolder}, so the result stands for that folder."
            )
        return base

    @cached_property
    def folders(self) -> list[Folder]:
        return search_path(self.candidate, self.run_folders, self.base)

    @cached_property
    def base_config(self) -> Config | None:
        return find_config([folder for folder in self.folders if not folder.beside_checkpoint])

    @property
    def is_in_pipeline(self) -> bool:
        """Whether the base model is one component of a diffusers pipeline."""
        return self.base is not None and diffusers.is_pipeline(self.base.folder.parent)

    @cached_property
    def tokenizer(self) -> Folder | None:
        """What --tokenizer names."""
        name = self.options.tokenizer
        if name is None:
            return None
        return Folder(find_base(name, self.open_files, "--tokenizer").folder, name, beside_checkpoint=False)

    @cached_property
    def tokenizer_home(self) -> Folder | None:
        """The folder that the result's tokenizer comes from."""
        return tokenizer_home([self.tokenizer] if self.tokenizer else self.folders)

    @cached_property
    def token_count(self) -> int | None:
        """A large vocabulary is slow to parse, so ask only where it decides something."""
        return token_count(self.tokenizer_home) if self.tokenizer_home else None

    @cached_property
    def saved_files(self) -> SavedFiles:
        return SavedFiles(self.candidate, self.checkpoint, self.folders)

    @cached_property
    def plain_base(self) -> Tensors:
        """The weights of --model, dequantized where they are in a scheme that we read."""
        stored, config = self.base.tensors if self.base else {}, self.base_config
        return dequantize_if_known(stored, config.quantization) if config else stored

    @property
    def is_base_dequantized(self) -> bool:
        return any(isinstance(tensor, Dequantized) for tensor in self.base_tensors().values())

    def base_tensors(self) -> Tensors:
        """For comparing with, where the job can do without them."""
        try:
            return self.plain_base
        except Error as error:
            self.notes.report(Code.UNCHECKED, f"The weights of --model could not be used to check the names: {error}")
            return {}

    def require_base(self, purpose: str) -> BaseModel:
        """Whoever takes values from it must add its identity to the result's fingerprint."""
        if self.base is None:
            raise SourceError(f"{purpose} needs the base model's weights: name the base model with --model.")
        if not self.base.tensors:
            raise SourceError(f"{purpose} needs the base model's weights: --model {self.base.name} has no weights.")
        return self.base

    def matcher(self, config: Config | None) -> Matcher | None:
        """None if there is neither a config nor a base model with weights."""
        base = self.base_tensors()
        if config is None and not base:
            return None
        config = config or Config({}, {}, str(self.options.model), beside_checkpoint=False)
        transformers = InstalledTransformers(self.home_of(config), trust_remote_code=self.options.trust_remote_code)
        is_plain = base and not quantized_modules(base)
        headers = BaseHeaders(base, self.base.name, self.base_config) if self.base and is_plain else None
        return Matcher(config, transformers, base, self.base_config, headers)

    @cached_property
    def base_matcher(self) -> Matcher | None:
        return self.matcher(self.base_config) if self.base_config else None

    def home_of(self, config: Config) -> Folder | None:
        return None if config.is_embedded else home_of(config, self.folders)

    def begin_checking(self) -> None:
        """From here on, what is read is checked against its stored CRCs."""
        if not self.options.no_crc:
            self.open_files.crcs.begin()


def open_job(sources: Sources, options: Options, open_files: OpenFiles, notes: Notes, out: str | None = None) -> Job:
    """Locate the checkpoint, and read its metadata. An earlier result in `out` is not taken for it."""
    paths = source_list(sources)
    if options.step == "all":
        raise UsageError("--step all is for to-safetensors and inspect. Choose one with --step latest or --step N.")
    if options.step is not None:
        run = Run.at(paths, options.key, out)
        if step := chosen_step(run, options.step, open_files, notes):
            return open_step(run, step, options, open_files, notes, out)
    return _open_at([source_place(path, open_files) for path in paths], options, open_files, notes, out)


def open_step(
    run: Run, step: Entry, options: Options, open_files: OpenFiles, notes: Notes, out: str | None = None
) -> Job:
    job = _open_at(run.places(step, open_files), options, open_files, notes, out, is_step=True)
    return replace(job, run_folders=tuple(run.folders_above(step, open_files)))


def _open_at(
    places: list[Place],
    options: Options,
    open_files: OpenFiles,
    notes: Notes,
    out: str | None,
    *,
    is_step: bool = False,
) -> Job:
    candidate = locate(places, notes, options.key, open_files.place(out) if out else None, is_step=is_step)
    checkpoint = candidate.read(notes)
    versions = tuple(sorted(repr(file.version) for file in open_files.files))
    return Job(options, open_files, notes, candidate, checkpoint, versions)
