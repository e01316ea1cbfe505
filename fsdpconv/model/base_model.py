"""A base model that is named by a folder, a URL or a Hub id."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, replace
from functools import cached_property

from fsdpconv.errors import SourceError
from fsdpconv.locations import Location, PathLike
from fsdpconv.notes import Notes
from fsdpconv.readers.format import Candidate
from fsdpconv.readers.formats import candidates_in
from fsdpconv.readers.series.grouping import resolve_series
from fsdpconv.readers.subtrees import select_weights
from fsdpconv.regexes import regex
from fsdpconv.storage.base import Place
from fsdpconv.storage.hub import HUB_ID, HubModel
from fsdpconv.storage.open_files import OpenFiles
from fsdpconv.tensors.lazy import Tensors

# model.safetensors, pytorch_model.bin.index.json, diffusion_pytorch_model.fp16-00001-of-00002.safetensors
_WEIGHTS = regex(r"(diffusion_)?(pytorch_)?model(\.b?fp?16)?(-[0-9]+-of-[0-9]+)?\.(safetensors|bin)(\.index\.json)?")
_FILE = regex(r"\.(pt|pth|bin|ckpt|safetensors|distcp)$|/(checkpoint|global_step|step|iter)[-_]?[0-9]+")


@dataclass(frozen=True)
class BaseModel:
    """What `--model` names."""

    name: str
    folder: Place
    """Has the small files. For a Hub model it is in the cache."""
    hub: HubModel | None = None
    subfolder: str | None = None
    """Where it lies in the repository or the pipeline that was named."""

    def inside(self, subfolder: str) -> BaseModel:
        repository, at, revision = self.name.partition("@") if self.hub else (self.name, "", "")
        name = f"{repository.rstrip('/')}/{subfolder}{at}{revision}"
        return replace(self, name=name, folder=self.folder / subfolder, subfolder=subfolder)

    @property
    def files(self) -> Place:
        """Has the large files too."""
        if self.hub is None:
            return self.folder
        return self.hub.files / self.subfolder if self.subfolder else self.hub.files

    @cached_property
    def tensors(self) -> Tensors:
        """Under the names in its files; empty if it has none. Only headers are read here."""
        return tensors_of(self._weights)

    def identity(self) -> object:
        """Changes with the weights: a Hub model's commit, or else the dates of the files."""
        if self.hub or self._weights is None:
            return self.hub.commit if self.hub else self.folder.name
        return sorted(repr(place.open().version) for place in self._weights.files)

    @cached_property
    def _weights(self) -> Candidate | None:
        """Where the cache has them all, the Hub need not be asked."""
        local = published_weights(self.folder)
        if self.hub is None or (local and local.files and not resolve_series(local).problems):
            return local
        return published_weights(self.files)


def find_base(name: PathLike, open_files: OpenFiles, option: str = "--model") -> BaseModel:
    name, place = str(Location(name)), open_files.place(name)
    if place.is_file() and place.name in ("config.json", "model_index.json"):
        return BaseModel(name, place.parent)
    if place.is_dir():
        return BaseModel(name, place)
    hub_id = None if place.is_file() else HUB_ID.fullmatch(name)
    # With three steps, a mistyped path is likelier than a Hub id, if it starts in a folder that exists.
    if hub_id is None or (hub_id["subfolder"] and place.parent.parent.is_dir()):
        raise SourceError(f"{option} {name} is not a folder. Give a model's folder or its Hub id.")
    hub = HubModel(hub_id, open_files, option)
    folder = hub.cache / hub.subfolder if hub.subfolder else hub.cache
    if hub.subfolder and not folder.is_dir():
        raise SourceError(
            f"{option} {name} is no folder here, and {hub_id['repository']} on the Hub has no such folder.".lstrip()
        )
    return BaseModel(name, folder, hub, hub.subfolder)


def source_place(name: str, open_files: OpenFiles) -> Place:
    """A checkpoint may be named by its Hub id too, unless the name begins as a local path does."""
    place, hub_id = open_files.place(name), HUB_ID.fullmatch(name)
    owner, slash, _ = name.partition("/")
    if hub_id is None or not slash or os.path.lexists(owner) or _FILE.search(name):
        return place
    return find_base(name, open_files, "").files


def published_weights(folder: Place) -> Candidate | None:
    """The files that from_pretrained would load."""

    def rank(candidate: Candidate) -> tuple[bool, ...]:
        is_variant = re.search(r"\.b?fp?16", candidate.place.name) is not None
        return is_variant, not candidate.format.is_output, candidate.index is not None

    found = candidates_in(folder, folder.listing()[1])
    return min((each for each in found if _WEIGHTS.fullmatch(each.place.name)), key=rank, default=None)


def tensors_of(weights: Candidate | None) -> Tensors:
    if weights is None:
        return {}
    checkpoint = weights.read()
    if checkpoint.problems:
        raise checkpoint.problems[0]
    return select_weights(checkpoint, weights, Notes(quiet=True)).named()
