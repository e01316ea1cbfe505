"""What a TRL run has left of the chat template and the end token that it trained."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from fsdpconv.containers.torch_file import has_torch_magic, open_torch_file
from fsdpconv.containers.unpickler import Record
from fsdpconv.model.folders import Folder
from fsdpconv.regexes import regex
from fsdpconv.storage.base import Place

TRAINING_ARGS = "training_args.bin"
_CLOCK_SKEW = 60
# TRL writes a model card above its checkpoints, and logs metrics of its own.
_SIGNS_OF_TRL = {
    "README.md": regex(rb"\A---\s.*?^- trl\s*$.*?^---", re.DOTALL | re.MULTILINE),
    "trainer_state.json": regex(rb'"(mean_token_accuracy|rewards/chosen|completions/mean_length)":'),
}


class TrainingArgs(NamedTuple):
    place: Place
    eos_token: str | None
    chat_template_path: str | None
    """A Jinja file, or else a model whose template, added tokens and end token were cloned."""
    output_dir: str | None

    @property
    def clones_a_model(self) -> bool:
        return self.chat_template_path is not None and not self.chat_template_path.endswith((".jinja", ".j2"))

    def template_file(self) -> Path | None:
        """Where it still lies as it did in training. A checkpoint from elsewhere is not given files of this machine."""
        if self.place.remote or self.chat_template_path is None or self.clones_a_model:
            return None
        saved = Path(self.place.identity())
        # A relative path starts where the run was launched. So does that of its output folder.
        starts = [
            folder for folder in saved.parents if self.output_dir and saved.is_relative_to(folder / self.output_dir)
        ]
        is_known = self.output_dir is not None and not os.path.isabs(self.output_dir)
        for start in (*(starts[:1] if is_known else ()), Path()):
            path = start / self.chat_template_path
            if os.path.isfile(path) and path.resolve().suffix in (".jinja", ".j2"):
                return path if path.stat().st_mtime <= os.path.getmtime(saved) + _CLOCK_SKEW else None
        return None


def find_training_args(folders: list[Folder]) -> TrainingArgs | None:
    """The pickle is read as data. It also holds the Hub token, so nothing else is taken from it."""
    folder = next((each for each in folders if each.beside_checkpoint and TRAINING_ARGS in each.names), None)
    if folder is None or not has_torch_magic(file := (folder.place / TRAINING_ARGS).open()):
        return None
    root = open_torch_file(file).root
    fields = root.fields if isinstance(root, Record) else root if isinstance(root, dict) else {}
    values = (fields.get(name) for name in ("eos_token", "chat_template_path", "output_dir"))
    eos_token, template, output_dir = (value if isinstance(value, str) and value else None for value in values)
    return TrainingArgs(folder.place / TRAINING_ARGS, eos_token, template, output_dir)


def is_run_of_trl(folders: list[Folder]) -> bool:
    return any(
        sign.search((folder.place / name).open().read(0, 1 << 14))
        for folder in folders
        for name, sign in _SIGNS_OF_TRL.items()
        if folder.beside_checkpoint and name in folder.names
    )
