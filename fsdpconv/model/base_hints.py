"""The base model's name, where a file beside the checkpoint gives it away. It is only ever suggested."""

import re
from collections.abc import Iterator
from contextlib import suppress

from fsdpconv.errors import Error
from fsdpconv.model.folders import Folder

# In a model card's front matter: `base_model: Qwen/Qwen3-8B`, or the same as a list of one.
_CARD_FIELD = re.compile(r"\A---\r?\n(?:(?!---).*\n)*?base_model:\s*(?:-\s*)?['\"]?([^\s'\"]+)")
_FIELDS = (("adapter_config.json", "base_model_name_or_path"), ("args.json", "model"))
_PLAUSIBLE = re.compile(r"[\w./~][\w./@~+-]{0,200}")


def named_base(folders: list[Folder]) -> str | None:
    beside = [folder for folder in folders if folder.beside_checkpoint]
    # The Trainer writes its model card into the run's folder, above the steps.
    runs = [folder.place.parent for folder in beside if re.fullmatch(r"checkpoint-[0-9]+", folder.place.name)]
    with suppress(Error):
        for name in _claims([*beside, *(Folder(run, str(run), beside_checkpoint=True) for run in runs)]):
            if isinstance(name, str) and _PLAUSIBLE.fullmatch(name):
                return name
    return None


def advice_on_base(folders: list[Folder]) -> str:
    name = named_base(folders)
    return (
        f"A file beside the checkpoint names its base: pass --model {name}."
        if name
        else "Name the base model with --model."
    )


def _claims(folders: list[Folder]) -> Iterator[object]:
    for folder in folders:
        for file, field in _FIELDS:
            if file in folder.names:
                yield folder.read_json(file).get(field)
        if "README.md" in folder.names:
            start = (folder.place / "README.md").open().read(0, 1 << 14).decode("utf-8-sig", "replace")
            if match := _CARD_FIELD.match(start):
                yield match[1]
