"""A base model that is named by a folder, a URL or a Hub id."""

import os
import re
from functools import cached_property

from fsdpconv.errors import SourceError
from fsdpconv.notes import Notes
from fsdpconv.readers.format import Candidate
from fsdpconv.readers.formats import candidates_in
from fsdpconv.readers.series.grouping import resolve_series
from fsdpconv.readers.subtrees import select_weights
from fsdpconv.storage.base import Place
from fsdpconv.storage.open_files import OpenFiles, PathLike
from fsdpconv.tensors.lazy import Tensors

_HUB_ID = re.compile(r"([A-Za-z0-9][\w.-]*/)?[A-Za-z0-9][\w.-]*(@[\w./-]+)?")
_WEIGHTS = re.compile(r"(pytorch_)?model(-[0-9]+-of-[0-9]+)?\.(safetensors|bin)(\.index\.json)?")
_SMALL_FILES = [
    "*.json",
    "*.txt",
    "*.model",
    "*.jinja",
    "*.py",
    "*.tiktoken",
    "*.spm",
    "*.codes",
    "tokenizer.model.v*",
    "*.tokenizer",
    "language_model/*",
    "speaker_embeddings/*",
]


class BaseModel:
    """What `--model` names. A Hub model's small files are downloaded; its weights are only ever read by range."""

    def __init__(self, name: PathLike, open_files: OpenFiles, option: str = "--model") -> None:
        self.name, self._open_files, self._option = os.fspath(name), open_files, option
        self.folder = open_files.place(name)
        self.on_hub = False
        if self.folder.is_file() and self.folder.name == "config.json":
            self.folder = self.folder.parent
        elif not self.folder.is_dir():
            if self.folder.is_file() or not _HUB_ID.fullmatch(self.name):
                raise SourceError(f"{option} {self.name} is not a folder. Give a model's folder or its Hub id.")
            self.folder, self.on_hub = open_files.place(self._download()), True

    def _download(self) -> str:
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

        repository, _, revision = self.name.partition("@")
        bars_were_on = not are_progress_bars_disabled()
        disable_progress_bars()
        try:
            return str(snapshot_download(repository, revision=revision or None, allow_patterns=_SMALL_FILES))
        except Exception as error:  # The client's classes differ between its releases.
            reason = " ".join(str(error).split())[:200]
            raise SourceError(
                f"{self._option} {self.name} is no folder here, and could not be fetched from the Hub ({reason}). "
                "Check the spelling and the network; for a gated or private model, run `hf auth login`."
            ) from error
        finally:
            if bars_were_on:
                enable_progress_bars()

    @cached_property
    def tensors(self) -> Tensors:
        """Under the names in its files; empty if it has none. Only headers are read here."""
        if self._weights is None:
            return {}
        checkpoint = self._weights.read()
        if checkpoint.problems:
            raise checkpoint.problems[0]
        return select_weights(checkpoint, self._weights, Notes(quiet=True)).named()

    def identity(self) -> object:
        """Changes with the weights: a Hub model's commit, or else the dates of the files."""
        if self.on_hub or self._weights is None:
            return self.folder.name
        return sorted(repr(place.open().version) for place in self._weights.files)

    @cached_property
    def _weights(self) -> Candidate | None:
        """The files that from_pretrained would load. A Hub model's are local if they happen to be in the cache."""
        local = _published_weights(self.folder)
        if not self.on_hub or (local and local.files and not resolve_series(local).problems):
            return local
        return _published_weights(self._open_files.place(f"hf://{self.name}"))


def _published_weights(folder: Place) -> Candidate | None:
    found = [c for c in candidates_in(folder, folder.listing()[1]) if _WEIGHTS.fullmatch(c.place.name)]
    return min(found, key=lambda c: (not c.format.is_output, c.index is not None), default=None)
