"""A sentence-transformers model: a transformer, and the modules that modules.json puts after it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from fsdpconv import jsonfile
from fsdpconv.errors import UnsupportedError, parsing
from fsdpconv.model.base_model import published_weights, tensors_of
from fsdpconv.model.folders import OLD_TRANSFORMER_FOLDER, Folder
from fsdpconv.readers.checkpoint import contained
from fsdpconv.tensors.lazy import Tensors

MODULES = "modules.json"
_WITHOUT_WEIGHTS = ("Pooling", "Normalize", "Dropout", "SpladePooling", "LogitScore")
_ROUTERS = ("Router", "Asym")


class Module(NamedTuple):
    name: str
    """What the state dict calls it, usually its number."""
    path: str
    kind: str

    @property
    def may_have_weights(self) -> bool:
        return self.kind not in _WITHOUT_WEIGHTS


@dataclass(frozen=True)
class SentenceTransformerFolder:
    home: Folder
    entries: list[dict[str, Any]]
    """As modules.json has them."""
    first: Module
    later: list[Module]

    def saved_weights(self, module: Module) -> Tensors:
        """Those that lie in its folder."""
        return tensors_of(published_weights(self.home.whole / module.path)) if module.may_have_weights else {}

    def refuse_nested_models(self) -> None:
        """Only a transformer at the top, with plain modules after it, can be written."""
        is_nested = self.first.may_have_weights and self.first.path not in ("", OLD_TRANSFORMER_FOLDER)
        for module in (self.first, *self.later):
            if module.kind in _ROUTERS or (module is self.first and is_nested):
                raise UnsupportedError(
                    f"{MODULES} in {self.home.label} has a {module.kind}, whose folders are not supported. "
                    "`fsdpconv to-torch --names stored` writes the state dict, which the model can load and save."
                )


def find_sentence_transformer(folders: list[Folder]) -> SentenceTransformerFolder | None:
    home = next((folder for folder in folders if MODULES in folder.names), None)
    if home is None:
        return None
    where = f"{MODULES} in {home.label}"
    entries = jsonfile.parse(home.read(MODULES), where)
    if not isinstance(entries, list):  # Another program's file.
        return None
    with parsing(where):
        first, *later = (_module(entry, where) for entry in entries)
        return SentenceTransformerFolder(home, entries, first, later)


def _module(entry: dict[str, Any], where: str) -> Module:
    path = entry["path"] and contained(entry["path"], where)
    return Module(str(entry["name"]), path, entry["type"].rpartition(".")[2])
