"""The base model's name, where a file beside the checkpoint gives it away. It is only ever suggested."""

from collections.abc import Iterator
from contextlib import suppress

from fsdpconv.errors import Error
from fsdpconv.model.folders import Folder
from fsdpconv.regexes import regex

_FIELDS = (("adapter_config.json", "base_model_name_or_path"), ("args.json", "model"))
_PLAUSIBLE = regex(r"[\w./~][\w./@~+-]{0,200}")


def named_base(folders: list[Folder]) -> str | None:
    beside = [folder for folder in folders if folder.beside_checkpoint]
    with suppress(Error):
        for name in _claims(beside):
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
            import yaml

            start = (folder.place / "README.md").open().read(0, 1 << 14)
            with suppress(yaml.YAMLError, RecursionError, StopIteration):
                metadata = next(yaml.load_all(start.partition(b"\n---")[0], yaml.BaseLoader))
                base = metadata.get("base_model") if isinstance(metadata, dict) else None
                yield base[0] if isinstance(base, list) and base else base
