"""The tokenizer's files."""

import json
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from fsdpconv.codes import Code
from fsdpconv.errors import parsing
from fsdpconv.model.assets.chat_template import chat_templates, is_template_file
from fsdpconv.model.assets.code import data_files, remote_code
from fsdpconv.model.assets.file import Assets, copy_of
from fsdpconv.model.folders import CONFIG, TOKENIZER_SETTINGS, Folder
from fsdpconv.notes import Notes
from fsdpconv.regexes import regex
from fsdpconv.text import some

SETTINGS = TOKENIZER_SETTINGS
SPECIAL_TOKENS, _ADDED_TOKENS = "special_tokens_map.json", "added_tokens.json"
_OTHER_SETTINGS = (SPECIAL_TOKENS, _ADDED_TOKENS, "normalizer.json")
WHOLE = "tokenizer.json"
# transformers, llama.cpp or mistral-common opens these, whatever the tokenizer's class is.
_OF_ANY_CLASS = regex(r"tokenizer\.json|tekken\.json|tiktoken\.model|tokenizer\.model(\.v\d+)?")
_BPE = {"vocab.json", "merges.txt"}
_GENERIC = ("PreTrainedTokenizer", "TokenizersBackend")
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
    return (
        is_template_file(name)
        or _is_setting(name)
        or name in _declared_vocabularies()
        or bool(_OF_ANY_CLASS.fullmatch(name))
    )


def _vocabulary_in(folder: Folder, folders: list[Folder]) -> list[str]:
    """The files that this folder's tokenizer opens, besides its settings. Any of `folders` may have the config."""
    settings, known = folder.fields(SETTINGS), known_tokenizers()
    config = next((fields for each in (folder, *folders) if "model_type" in (fields := each.fields(CONFIG))), {})
    by_type = known["class_of"].get(str(config.get("model_type")))
    name = str(settings.get("tokenizer_class") or config.get("tokenizer_class") or by_type).removesuffix("Fast")
    # A class that is not known may open any of them, but a vocab.txt alone shows no tokenizer.
    is_meant = SETTINGS in folder.names or (folders == [folder] and not folder.beside_checkpoint)
    opened = set(known["files"].get(name, _declared_vocabularies() if is_meant else ()))
    if name in _GENERIC and WHOLE in folder.names:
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
    settings = home.fields(SETTINGS)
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
        return chat_templates(folders, None)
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
        files = {name: file for name, file in files.items() if name != SPECIAL_TOKENS}
        files |= {name: copy_of(name, run) for name in run.names if _is_setting(name)}
        home = run
    elif SETTINGS not in home.names:  # Only tokenizer.json was saved, which does not say what the special tokens are.
        further = next((each for each in folders[folders.index(home) :] if SETTINGS in each.names), None)
        if further and WHOLE in further.names and _has_same_added_tokens(home, further):
            files = {name: copy_of(name, further) for name in further.names if _is_setting(name)} | files
    return files | chat_templates(folders, home)


def _tokens_named_in(folder: Folder) -> set[str]:
    """The special and added tokens in a tokenizer's settings."""
    found = set(folder.fields(_ADDED_TOKENS))
    for fields in (folder.fields(SETTINGS), folder.fields(SPECIAL_TOKENS)):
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


def _tokens_in(folder: Folder) -> dict[str, int]:
    return token_ids(folder.fields, folder.read("vocab.txt") if "vocab.txt" in folder.names else b"", folder.label)


def token_ids(fields_of: Callable[[str], dict[str, Any]], lines: bytes, where: str) -> dict[str, int]:
    """Each token's id, where a file of text tells; otherwise empty. `lines` are those of a vocab.txt."""
    whole = fields_of(WHOLE)
    vocabulary = whole["model"].get("vocab") if isinstance(whole.get("model"), dict) else fields_of("vocab.json")
    vocabulary = vocabulary or [[line] for line in lines.decode(errors="replace").split("\n") if line]
    with parsing(f"The tokenizer in {where}"):
        if isinstance(vocabulary, list):  # A Unigram model lists each token with its score.
            vocabulary = {entry[0]: number for number, entry in enumerate(vocabulary)}
        added = {entry["content"]: entry["id"] for entry in whole.get("added_tokens") or ()}
        tokens = vocabulary | fields_of(_ADDED_TOKENS) | added if vocabulary else {}
    return {token: number for token, number in tokens.items() if type(number) is int}


def added_token_ids(fields_of: Callable[[str], dict[str, Any]], where: str) -> dict[str, int]:
    """Special tokens are among these, which are known even where the vocabulary is SentencePiece's or tiktoken's."""
    with parsing(f"The tokenizer in {where}"):
        decoder = fields_of(SETTINGS).get("added_tokens_decoder") or {}
        added = {entry["content"]: entry["id"] for entry in fields_of(WHOLE).get("added_tokens") or ()}
        return fields_of(_ADDED_TOKENS) | {entry["content"]: int(number) for number, entry in decoder.items()} | added


def end_token(fields_of: Callable[[str], dict[str, Any]]) -> str | None:
    """special_tokens_map.json overrules the settings, unless those list the added tokens."""
    settings = fields_of(SETTINGS)
    overruling = None if "added_tokens_decoder" in settings else fields_of(SPECIAL_TOKENS).get("eos_token")
    token = overruling or settings.get("eos_token")
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None


def token_count(folder: Folder) -> int | None:
    """One more than the highest id. None where only SentencePiece or tiktoken could tell."""
    tokens = _tokens_in(folder)
    return max(tokens.values()) + 1 if tokens else None
