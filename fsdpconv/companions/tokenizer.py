"""The tokenizer's files, and the chat template."""

import re
from functools import cache

from fsdpconv.companions.file import Companion, Companions, copy_of
from fsdpconv.fit import table
from fsdpconv.model.side_files import Folder
from fsdpconv.notes import Notes

SETTINGS = "tokenizer_config.json"
_OTHER_SETTINGS = ("special_tokens_map.json", "added_tokens.json", "normalizer.json")
# What tokenizers outside transformers call their files: tekken.json, tokenizer.model.v3, qwen.tiktoken
_OTHER_VOCABULARIES = re.compile(
    r"tekken\.json|(tokenizer|tiktoken)\.model(\.v\d+)?|(\w+_)?vocab(\.\w+|-\w+\.json)|[\w.-]+\.(tiktoken|spm)"
)
_TEMPLATE = "chat_template.jinja"
_TEMPLATE_FILES = (_TEMPLATE, "chat_template.json")
_TEMPLATE_FOLDER = "additional_chat_templates"


@cache
def _declared_vocabularies() -> frozenset[str]:
    return frozenset(table.header()["tokenizer_files"]) - {SETTINGS, *_OTHER_SETTINGS}


def _is_vocabulary(name: str) -> bool:
    return name in _declared_vocabularies() or _OTHER_VOCABULARIES.fullmatch(name) is not None


def _is_setting(name: str) -> bool:
    return name == SETTINGS or name in _OTHER_SETTINGS


def is_tokenizer_file(name: str) -> bool:
    return _is_vocabulary(name) or _is_setting(name) or name in _TEMPLATE_FILES


def tokenizer_home(folders: list[Folder]) -> Folder | None:
    """A tokenizer's files only work together, so all come from the nearest folder that has a vocabulary."""
    for belongs in (_is_vocabulary, _is_setting):
        for folder in folders:
            if any(map(belongs, folder.names)):
                return folder
    return None


def tokenizer_files(folders: list[Folder], notes: Notes) -> Companions:
    home = tokenizer_home(folders)
    if home is None:
        return _chat_templates(folders, None)
    nearer = [folder for folder in folders[: folders.index(home)] if any(map(_is_setting, folder.names))]
    if nearer:
        notes.warn(
            f"{nearer[0].label} has tokenizer settings but no vocabulary, so the tokenizer is from {home.label}. "
            "Tokens added in training are not in it: name the trained tokenizer with --tokenizer."
        )
    files = {name: copy_of(name, home) for name in home.names if _is_vocabulary(name) or _is_setting(name)}
    return files | _chat_templates(folders, home)


def _template_files(folder: Folder) -> list[str]:
    further = folder.files_under(_TEMPLATE_FOLDER) if _TEMPLATE_FOLDER in folder.subfolders else []
    return [name for name in _TEMPLATE_FILES if name in folder.names] + [n for n in further if n.endswith(".jinja")]


def _chat_templates(folders: list[Folder], home: Folder | None) -> Companions:
    """The nearest template is the one that the model was trained with, whichever folder the tokenizer is from."""
    for position, folder in enumerate(folders):
        if names := _template_files(folder):
            return {name: copy_of(name, folder) for name in names}
        inline = folder.read_json(SETTINGS).get("chat_template") if SETTINGS in folder.names else None
        if inline:
            # A tokenizer reads it where it is. A processor needs a file, and had one if a further folder has.
            is_enough = folder is home and not any(map(_template_files, folders[position + 1 :]))
            return {} if is_enough else _as_files(inline, folder.label)
    return {}


def _as_files(inline: object, origin: str) -> Companions:
    """tokenizer_config.json holds one template, or a list of named ones."""
    entries = inline if isinstance(inline, list) else [{"name": "default", "template": inline}]
    files = {}
    for entry in entries:
        name, text = (entry.get("name"), entry.get("template")) if isinstance(entry, dict) else (None, None)
        if isinstance(text, str) and isinstance(name, str) and re.fullmatch(r"[\w-]+", name):
            path = _TEMPLATE if name == "default" else f"{_TEMPLATE_FOLDER}/{name}.jinja"
            files[path] = Companion(text.encode(errors="replace"), origin)
    return files


def end_token_id(folder: Folder) -> int | None:
    """That of eos_token, if it is an added token, as it nearly always is."""
    token = folder.read_json(SETTINGS).get("eos_token") if SETTINGS in folder.names else None
    text = token.get("content") if isinstance(token, dict) else token
    added = folder.read_json("tokenizer.json").get("added_tokens") if text and "tokenizer.json" in folder.names else []
    entries = [entry for entry in added if isinstance(entry, dict)] if isinstance(added, list) else []
    return next((entry.get("id") for entry in entries if entry.get("content") == text), None)


def token_count(folder: Folder) -> int | None:
    """One more than the highest id, where a JSON file tells. A large vocabulary is slow to parse."""
    if "tokenizer.json" in folder.names:
        fields = folder.read_json("tokenizer.json")
        model, added = fields.get("model"), fields.get("added_tokens")
        vocabulary = model.get("vocab") if isinstance(model, dict) else None
        ids = [token.get("id") for token in added if isinstance(token, dict)] if isinstance(added, list) else []
    elif "vocab.json" in folder.names:
        vocabulary = folder.read_json("vocab.json")
        ids = list(folder.read_json("added_tokens.json").values()) if "added_tokens.json" in folder.names else []
    else:
        return None
    if not isinstance(vocabulary, dict | list):
        return None
    return max([len(vocabulary), *(number + 1 for number in ids if type(number) is int)])
