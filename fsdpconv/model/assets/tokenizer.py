"""The tokenizer's files, and the chat template."""

import json
import re
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from fsdpconv.codes import Code
from fsdpconv.errors import DamagedError, parsing
from fsdpconv.model.assets.code import data_files, remote_code
from fsdpconv.model.assets.file import Asset, Assets, copy_of
from fsdpconv.model.folders import CONFIG, Folder
from fsdpconv.notes import Notes
from fsdpconv.text import some

SETTINGS = "tokenizer_config.json"
_SPECIAL_TOKENS, _ADDED_TOKENS = "special_tokens_map.json", "added_tokens.json"
_OTHER_SETTINGS = (_SPECIAL_TOKENS, _ADDED_TOKENS, "normalizer.json")
_WHOLE = "tokenizer.json"
# transformers, llama.cpp or mistral-common opens these, whatever the tokenizer's class is.
_OF_ANY_CLASS = re.compile(r"tokenizer\.json|tekken\.json|tiktoken\.model|tokenizer\.model(\.v\d+)?")
_BPE = {"vocab.json", "merges.txt"}
_GENERIC = ("PreTrainedTokenizer", "TokenizersBackend")
_TEMPLATE = "chat_template.jinja"
_TEMPLATE_FILES = (_TEMPLATE, "chat_template.json")
TEMPLATE_FOLDER = "additional_chat_templates"
TABLE = Path(__file__).parents[1] / "tokenizers.json"


@cache
def known_tokenizers() -> dict[str, Any]:
    """The `files` that each of transformers' tokenizer classes opens, and the `class_of` each model type."""
    return dict(json.loads(TABLE.read_bytes()))


@cache
def _declared_vocabularies() -> frozenset[str]:
    """By any of transformers' tokenizers."""
    return frozenset(name for names in known_tokenizers()["files"].values() for name in names if not _is_setting(name))


def _is_setting(name: str) -> bool:
    return name == SETTINGS or name in _OTHER_SETTINGS


def is_tokenizer_file(name: str) -> bool:
    """Whether some tokenizer opens a file of this very name, which may have a folder."""
    is_template = name in _TEMPLATE_FILES or (name.startswith(f"{TEMPLATE_FOLDER}/") and name.endswith(".jinja"))
    return is_template or _is_setting(name) or name in _declared_vocabularies() or bool(_OF_ANY_CLASS.fullmatch(name))


def _vocabulary_in(folder: Folder, folders: list[Folder]) -> list[str]:
    """The files that this folder's tokenizer opens, besides its settings. Any of `folders` may have the config."""
    settings, known = _fields(folder, SETTINGS), known_tokenizers()
    config = next((fields for each in (folder, *folders) if "model_type" in (fields := _fields(each, CONFIG))), {})
    by_type = known["class_of"].get(str(config.get("model_type")))
    name = str(settings.get("tokenizer_class") or config.get("tokenizer_class") or by_type).removesuffix("Fast")
    # A class that is not known may open any of them, but a vocab.txt alone shows no tokenizer.
    is_meant = SETTINGS in folder.names or (folders == [folder] and not folder.beside_checkpoint)
    opened = set(known["files"].get(name, _declared_vocabularies() if is_meant else ()))
    if name in _GENERIC and _WHOLE in folder.names:
        opened = set()
    if name in known["files"] and opened >= _BPE and not set(folder.names) >= _BPE:
        opened -= _BPE  # One is of no use without the other.
    if settings.get("auto_map"):
        code = remote_code([settings], [folder, *folders], Notes(quiet=True))
        # Code that stays in another repository cannot be asked.
        declared = data_files(code) if code else {each for each in folder.names if each.endswith(".tiktoken")}
        if name not in known["files"] and any(map(folder.has, declared)):
            opened &= _BPE  # It may have inherited these.
        opened |= declared
    versions = settings.get("fast_tokenizer_files")  # One tokenizer.json for each range of transformers' releases.
    opened |= {each for each in folder.names if isinstance(versions, list) and each in versions}
    opened |= set(filter(_OF_ANY_CLASS.fullmatch, folder.names))
    return sorted(each for each in opened if folder.has(each) and not _is_setting(each))


def lacks_vocabulary(home: Folder, folders: list[Folder]) -> bool:
    """transformers 5 loads such a tokenizer without an error, and it encodes every text as nothing."""
    settings = _fields(home, SETTINGS)
    name = str(settings.get("tokenizer_class")).removesuffix("Fast")
    needs_one = name in _GENERIC or name in known_tokenizers()["files"]  # ByT5's has none.
    return needs_one and not settings.get("auto_map") and not _vocabulary_in(home, folders)


def own_files(folder: Folder, folders: list[Folder]) -> list[str]:
    return [*_vocabulary_in(folder, folders), *filter(_is_setting, folder.names)]


def tokenizer_home(folders: list[Folder]) -> Folder | None:
    """A tokenizer's files only work together, so all come from the nearest folder that has a vocabulary."""
    with_vocabulary = (folder for folder in folders if _vocabulary_in(folder, folders))
    with_settings = (folder for folder in folders if any(map(_is_setting, folder.names)))
    return next(with_vocabulary, None) or next(with_settings, None)


def tokenizer_files(folders: list[Folder], notes: Notes) -> Assets:
    home = tokenizer_home(folders)
    if home is None:
        return _chat_templates(folders, None)
    files = {name: copy_of(name, home) for name in own_files(home, folders)}
    run = next((folder for folder in folders[: folders.index(home)] if any(map(_is_setting, folder.names))), None)
    if run and (lost := _tokens_named_in(run) - _tokens_named_in(home)) and (lost := lost - _tokens_in(home).keys()):
        notes.report(
            Code.VOCABULARY,
            f"{run.label} has tokenizer settings but no vocabulary, and the tokenizer of {home.label} lacks its "
            f"{some(sorted(lost))}.",
            "Name the trained tokenizer with --tokenizer.",
        )
    elif run and SETTINGS in run.names:
        notes.tell(f"{run.label} has tokenizer settings but no vocabulary, so that is from {home.label}.")
        files = {name: file for name, file in files.items() if name != _SPECIAL_TOKENS}
        files |= {name: copy_of(name, run) for name in run.names if _is_setting(name)}
        home = run
    elif SETTINGS not in home.names:  # Only tokenizer.json was saved, which does not say what the special tokens are.
        further = next((each for each in folders[folders.index(home) :] if SETTINGS in each.names), None)
        if further and _WHOLE in further.names and _has_same_added_tokens(home, further):
            files = {name: copy_of(name, further) for name in further.names if _is_setting(name)} | files
    return files | _chat_templates(folders, home)


def _fields(folder: Folder, name: str) -> dict[str, Any]:
    """Empty for a file that is absent, or does not parse. That is reported if it goes into the result."""
    with suppress(DamagedError):
        return folder.read_json(name) if name in folder.names else {}
    return {}


def _tokens_named_in(folder: Folder) -> set[str]:
    """The special and added tokens in a tokenizer's settings."""
    found = set(_fields(folder, _ADDED_TOKENS))
    for fields in (_fields(folder, SETTINGS), _fields(folder, _SPECIAL_TOKENS)):
        pending = [value for name, value in fields.items() if name.endswith(("_token", "_tokens", "_tokens_decoder"))]
        while pending:
            value = pending.pop()
            if isinstance(value, str):
                found.add(value)
            elif isinstance(value, dict):
                pending += [value["content"]] if "content" in value else value.values()
            elif isinstance(value, list):
                pending += value
    return found


def _has_same_added_tokens(home: Folder, other: Folder) -> bool:
    """Whether the other's settings name only tokens that `home` has, and under the same ids."""
    ours, theirs = _tokens_in(home), _tokens_in(other)
    return all(token in ours and ours[token] == theirs.get(token) for token in _tokens_named_in(other))


def _template_files(folder: Folder) -> list[str]:
    further = folder.files_under(TEMPLATE_FOLDER) if TEMPLATE_FOLDER in folder.subfolders else []
    return [name for name in _TEMPLATE_FILES if name in folder.names] + [n for n in further if n.endswith(".jinja")]


def _chat_templates(folders: list[Folder], home: Folder | None) -> Assets:
    """The nearest template is the one that the model was trained with, whichever folder the tokenizer is from."""
    for position, folder in enumerate(folders):
        if names := _template_files(folder):
            return {name: copy_of(name, folder) for name in names}
        inline = _fields(folder, SETTINGS).get("chat_template")
        if inline:
            # A tokenizer reads it where it is. A processor needs a file, and had one if a further folder has.
            is_enough = folder is home and not any(map(_template_files, folders[position + 1 :]))
            return {} if is_enough else _as_files(inline, folder.label)
    return {}


def _as_files(inline: object, origin: str) -> Assets:
    """tokenizer_config.json holds one template, or a list of named ones."""
    entries = inline if isinstance(inline, list) else [{"name": "default", "template": inline}]
    files = {}
    for entry in entries:
        name, text = (entry.get("name"), entry.get("template")) if isinstance(entry, dict) else (None, None)
        if isinstance(text, str) and isinstance(name, str) and re.fullmatch(r"[\w-]+", name):
            path = _TEMPLATE if name == "default" else f"{TEMPLATE_FOLDER}/{name}.jinja"
            files[path] = Asset(text.encode(errors="replace"), origin)
    return files


def _tokens_in(folder: Folder) -> dict[str, int]:
    """Each token's id, where a file of text tells; otherwise empty. A large vocabulary is slow to parse."""
    whole = _fields(folder, _WHOLE)
    vocabulary = whole["model"].get("vocab") if isinstance(whole.get("model"), dict) else _fields(folder, "vocab.json")
    if not vocabulary and "vocab.txt" in folder.names:
        vocabulary = [[line] for line in folder.read("vocab.txt").decode(errors="replace").split("\n") if line]
    with parsing(f"The tokenizer in {folder.label}"):
        if isinstance(vocabulary, list):  # A Unigram model lists each token with its score.
            vocabulary = {entry[0]: number for number, entry in enumerate(vocabulary)}
        added = {entry["content"]: entry["id"] for entry in whole.get("added_tokens") or ()}
        tokens = vocabulary | _fields(folder, _ADDED_TOKENS) | added if vocabulary else {}
    return {token: number for token, number in tokens.items() if type(number) is int}


def end_token(folder: Folder) -> str | None:
    token = _fields(folder, SETTINGS).get("eos_token")
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None


def end_token_id(folder: Folder) -> int | None:
    text = end_token(folder)
    return _tokens_in(folder).get(text) if text else None


def token_count(folder: Folder) -> int | None:
    """One more than the highest id. None where only SentencePiece or tiktoken could tell."""
    tokens = _tokens_in(folder)
    return max(tokens.values()) + 1 if tokens else None
