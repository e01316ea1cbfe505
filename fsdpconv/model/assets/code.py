"""The modules that a config names, and those that they import. They are parsed and copied, never run."""

import ast
import posixpath
import warnings
from collections.abc import Iterator
from typing import Any

from fsdpconv.codes import Code
from fsdpconv.model.assets.file import Asset, Assets
from fsdpconv.model.classes import similar_class_names
from fsdpconv.model.folders import Folder
from fsdpconv.notes import Notes
from fsdpconv.regexes import regex
from fsdpconv.text import some

_FETCHING = ("cached_file", "get_file_from_repo", "hf_hub_download")
_VOCABULARY = regex(r"[\w.-]+\.(tiktoken|model|spm|bpe|vocab|codes)|[\w.-]*(vocab|merges)[\w.-]*\.(txt|json)")
_DATA_FILE = regex(r"(\w[\w-]*/)?\w[\w.-]*\.\w+")
_OF_THE_MODEL = regex(r"(adapter_|generation_)?config\.json|(pytorch_|adapter_)?model[.-].*")


def remote_code(settings: list[dict[str, Any]], folders: list[Folder], notes: Notes) -> Assets:
    classes = [named for fields in settings for named in _named_classes(fields)]
    pending = sorted({module for module, _ in classes})
    seen, files, absent = set(pending), {}, set()
    while pending:
        name = pending.pop()
        if home := next((folder for folder in folders if folder.has(name)), None):
            source = home.read(name)
            files[name] = Asset(source, home.label, home.foreign_target(name))
            for module, candidates in _imports(source, name):
                pending += sorted(set(candidates) - seen)
                seen.update(candidates)
                if module and not any(
                    each.has(f"{module}{end}") for each in folders for end in (".py", "/__init__.py")
                ):
                    absent.add(f"{module}.py")
    # A model that was first published with code of its own needs none once transformers has it.
    lacking = {module for module, name in classes if module not in files and not similar_class_names(name)}
    if lacking or absent:
        notes.report(
            Code.MISSING_CODE,
            f"The model is defined by code of its own, and {some(sorted(lacking | absent))} was not found.",
            "Give --model a folder or Hub id that has it.",
        )
    elif unused := sorted({module for module, _ in classes} - files.keys()):
        message = f"{some(unused)} was not found, so the result opens only without trust_remote_code."
        notes.report(Code.FEW_LOADERS, message, "Give --model a folder or Hub id that has it.")
    return files


def data_files(code: Assets) -> set[str]:
    """The files that it declares as a tokenizer's, or fetches from the model's folder. It may mention others."""
    named: list[ast.expr] = []
    names = set()
    for file in code.values():
        for node in ast.walk(_parsed(file.contents) if isinstance(file.contents, bytes) else ast.Module([], [])):
            if isinstance(node, ast.Dict):  # VOCAB_FILES_NAMES = {"vocab_file": "qwen.tiktoken"}
                pairs = zip(node.keys, node.values, strict=True)
                named += [value for key, value in pairs if isinstance(key, ast.Constant) and "file" in str(key.value)]
            elif isinstance(node, ast.Call) and getattr(node.func, "id", getattr(node.func, "attr", "")) in _FETCHING:
                named += [*node.args, *(keyword.value for keyword in node.keywords)]
            elif isinstance(node, ast.Constant) and _VOCABULARY.fullmatch(str(node.value)):
                names.add(str(node.value))
    names |= {str(node.value) for node in named if isinstance(node, ast.Constant)}
    return {name for name in names if _DATA_FILE.fullmatch(name) and not _OF_THE_MODEL.fullmatch(name)}


def _parsed(source: bytes) -> ast.Module:
    """Empty for what is no Python."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return ast.Module([], [])


def _named_classes(fields: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Each with its file. References are `module.Class`, or `repository--module.Class` for code that stays there."""
    auto_map, pipelines = fields.get("auto_map"), fields.get("custom_pipelines")
    entries = list(auto_map.values()) if isinstance(auto_map, dict) else [auto_map]
    if isinstance(pipelines, dict):
        entries += [pipeline.get("impl") for pipeline in pipelines.values() if isinstance(pipeline, dict)]
    for entry in entries:
        references = entry if isinstance(entry, list) else [entry]
        for reference in references:
            steps = reference.split(".")[:-1] if isinstance(reference, str) and "--" not in reference else []
            if steps and all(step and "/" not in step and "\\" not in step for step in steps):
                yield f"{'/'.join(steps)}.py", str(reference).rpartition(".")[2]


def _imports(source: bytes, name: str) -> Iterator[tuple[str | None, list[str]]]:
    """For each relative import, the module that must be there, if any, and all the files that it may mean."""
    tree = _parsed(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and 0 < node.level <= name.count("/") + 1:
            package = name.split("/")[: -node.level]
            module = [*package, *(node.module.split(".") if node.module else ())]
            paths = [[*module, alias.name] for alias in node.names]
            stems = {
                posixpath.join(*path[:depth]) for path in paths for depth in range(len(package) + 1, len(path) + 1)
            }
            # One inside a `try` or a function may never be needed.
            needed = posixpath.join(*module) if node.module and node in tree.body else None
            yield needed, [f"{stem}{end}" for stem in stems for end in (".py", "/__init__.py")]
