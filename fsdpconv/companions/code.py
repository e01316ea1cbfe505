"""The modules that a config names, and those that they import. They are parsed and copied, never run."""

import ast
import posixpath
import warnings
from collections.abc import Iterator
from typing import Any

from fsdpconv.companions.file import Companion, Companions
from fsdpconv.model.side_files import Folder
from fsdpconv.notes import Notes


def remote_code(settings: list[dict[str, Any]], folders: list[Folder], notes: Notes) -> Companions:
    named = {path for fields in settings for path in _named_modules(fields)}
    pending, seen, files = sorted(named), set(named), {}
    while pending:
        name = pending.pop()
        home = next((folder for folder in folders if folder.has(name)), None)
        if home:
            source = home.read(name)
            files[name] = Companion(source, home.label)
            imported = set(_imports(source, name)) - seen
            pending += imported
            seen |= imported
        elif name in named:
            notes.warn(f"config.json needs {name}, which was not found. Give --model a folder or Hub id that has it.")
    return files


def _named_modules(fields: dict[str, Any]) -> Iterator[str]:
    """References are `module.Class`, or `repository--module.Class` for code that stays where it is."""
    auto_map, pipelines = fields.get("auto_map"), fields.get("custom_pipelines")
    entries = list(auto_map.values()) if isinstance(auto_map, dict) else [auto_map]
    if isinstance(pipelines, dict):
        entries += [pipeline.get("impl") for pipeline in pipelines.values() if isinstance(pipeline, dict)]
    for entry in entries:
        references = entry if isinstance(entry, list) else [entry]
        for reference in references:
            steps = reference.split(".")[:-1] if isinstance(reference, str) and "--" not in reference else []
            if steps and all(step and "/" not in step and "\\" not in step for step in steps):
                yield f"{'/'.join(steps)}.py"


def _imports(source: bytes, name: str) -> Iterator[str]:
    """The files that a module's relative imports may mean."""
    try:
        with warnings.catch_warnings(action="ignore"):
            nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and 0 < node.level <= name.count("/") + 1:
            package = name.split("/")[: -node.level]
            for alias in node.names:
                steps = [*package, *(node.module.split(".") if node.module else ()), alias.name]
                for depth in range(len(package) + 1, len(steps) + 1):
                    yield f"{posixpath.join(*steps[:depth])}.py"
                    yield posixpath.join(*steps[:depth], "__init__.py")
