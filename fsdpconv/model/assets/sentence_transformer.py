"""The files that make a folder a sentence-transformers model."""

from fsdpconv import jsonfile
from fsdpconv.model.assets.file import Asset, Assets, copy_of
from fsdpconv.model.folders import OLD_TRANSFORMER_FOLDER, Folder
from fsdpconv.model.sentence_transformer import MODULES, SentenceTransformerFolder
from fsdpconv.regexes import regex

# Old releases named the transformer's settings after its type, as in sentence_roberta_config.json.
SETTINGS = regex(r"config_sentence_transformers\.json|sentence_[\w-]+_config\.json")
_OF_A_MODULE = regex(r"(\w+_)?config\.json|tokenizer\.json")


def sentence_transformer_files(encoder: SentenceTransformerFolder, folders: list[Folder]) -> Assets:
    """All but the modules' weights. The transformer goes at the top, wherever it was."""
    home = encoder.home
    files: Assets = {}
    for folder in reversed(folders):
        files |= {name: copy_of(name, folder) for name in folder.names if SETTINGS.fullmatch(name)}
    for module in (encoder.first, *encoder.later):
        if module.path in home.subfolders and module.path != OLD_TRANSFORMER_FOLDER:
            files |= {
                name: copy_of(name, home)
                for name in home.files_under(module.path)
                if _OF_A_MODULE.fullmatch(name.removeprefix(f"{module.path}/"))
            }
    if encoder.first.path == OLD_TRANSFORMER_FOLDER:
        entries = [encoder.entries[0] | {"path": ""}, *encoder.entries[1:]]
        return files | {MODULES: Asset(jsonfile.render(entries), home.label)}
    return files | {MODULES: copy_of(MODULES, home)}


def own_code(encoder: SentenceTransformerFolder) -> dict[str, object]:
    """A module's class may be defined beside it. This says so as a config's auto_map does."""
    kinds = [entry["type"] for entry in encoder.entries]
    return {"auto_map": {kind: kind for kind in kinds if encoder.home.has(f"{kind.rpartition('.')[0]}.py")}}
