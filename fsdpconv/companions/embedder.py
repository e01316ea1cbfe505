"""The files that make a folder a sentence-transformers model."""

import re

from fsdpconv import jsonfile
from fsdpconv.companions.file import Companion, Companions, copy_of
from fsdpconv.model.embedder import MODULES, Embedder
from fsdpconv.model.side_files import OLD_TRANSFORMER_FOLDER, Folder

# Old releases named the transformer's settings after its type, as in sentence_roberta_config.json.
SETTINGS = re.compile(r"config_sentence_transformers\.json|sentence_[\w-]+_config\.json")
_OF_A_MODULE = re.compile(r"(\w+_)?config\.json|tokenizer\.json")


def embedder_files(embedder: Embedder, folders: list[Folder]) -> Companions:
    """All but the modules' weights. The transformer goes at the top, wherever it was."""
    home = embedder.home
    files: Companions = {}
    for folder in reversed(folders):
        files |= {name: copy_of(name, folder) for name in folder.names if SETTINGS.fullmatch(name)}
    for module in (embedder.first, *embedder.later):
        if module.path in home.subfolders and module.path != OLD_TRANSFORMER_FOLDER:
            files |= {
                name: copy_of(name, home)
                for name in home.files_under(module.path)
                if _OF_A_MODULE.fullmatch(name.removeprefix(f"{module.path}/"))
            }
    if embedder.first.path == OLD_TRANSFORMER_FOLDER:
        entries = [embedder.entries[0] | {"path": ""}, *embedder.entries[1:]]
        return files | {MODULES: Companion(jsonfile.render(entries), home.label)}
    return files | {MODULES: copy_of(MODULES, home)}


def own_code(embedder: Embedder) -> dict[str, object]:
    """A module's class may be defined beside it. This says so as a config's auto_map does."""
    kinds = [entry["type"] for entry in embedder.entries]
    return {"auto_map": {kind: kind for kind in kinds if embedder.home.has(f"{kind.rpartition('.')[0]}.py")}}
