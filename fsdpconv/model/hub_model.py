"""A model on the Hub, at one commit. Its small files are downloaded; its weights are only ever read by range."""

import os
import re
from functools import cached_property

from fsdpconv.errors import SourceError
from fsdpconv.storage.base import Place
from fsdpconv.storage.open_files import OpenFiles
from fsdpconv.storage.overlay import Overlay
from fsdpconv.storage.retries import patiently, retried

_STEP = r"[A-Za-z0-9][\w.-]*"
# gpt2, Org/Model, Org/Pipeline/unet, Org/Model@refs/pr/3
HUB_ID = re.compile(rf"(?P<repository>{_STEP}(/{_STEP})?)(/(?P<subfolder>{_STEP}))?(@(?P<revision>[\w./-]+))?")
SMALL_FILES = [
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


class HubModel:
    def __init__(self, name: re.Match[str], open_files: OpenFiles, option: str) -> None:
        """`name` is a match of HUB_ID, which was given for `option`."""
        self._repository, self._open_files, self.subfolder = name["repository"], open_files, name["subfolder"]
        snapshot = _download(name, option)
        self.commit = os.path.basename(snapshot)
        self.cache = open_files.place(snapshot)

    @cached_property
    def files(self) -> Place:
        """All of the commit's, each from the cache if it is there."""
        return Overlay(self.cache, self._open_files.place(f"hf://{self._full_id()}@{self.commit}"))

    def _full_id(self) -> str:
        """The Hub still answers to old ids such as gpt2, but its file system does not."""
        from huggingface_hub import model_info

        if "/" in self._repository:
            return self._repository
        return str(retried(self._repository, lambda: model_info(self._repository, revision=self.commit)).id)


def _download(name: re.Match[str], option: str) -> str:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

    def request() -> str:
        return str(snapshot_download(name["repository"], revision=name["revision"], allow_patterns=SMALL_FILES))

    bars_were_on = not are_progress_bars_disabled()
    disable_progress_bars()
    try:
        return patiently(name[0], request)
    except Exception as error:  # The client's classes differ between its releases.
        reason = " ".join(str(error).split())[:200]
        raise SourceError(
            f"{option} {name[0]} is no folder here, and could not be fetched from the Hub ({reason}). "
            "Check the spelling and the network; for a gated or private model, run `hf auth login`."
        ) from error
    finally:
        if bars_were_on:
            enable_progress_bars()
