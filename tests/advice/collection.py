"""Finds the messages in the package that recommend an option or a command."""

import ast
import re

from tests.support.common import ROOT

_MENTION = re.compile(r"(?<![\w-])--[a-z]|`fsdpconv ")


def _text(node):
    if isinstance(node, ast.JoinedStr):
        return "".join(part.value if isinstance(part, ast.Constant) else "{}" for part in node.values)
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""


def _strings(node):
    """Not docstrings, and not usage errors, which say how an option is spelled."""
    is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    if is_docstring or (isinstance(node, ast.Call) and getattr(node.func, "id", "") == "UsageError"):
        return
    if text := _text(node):
        yield text
    else:
        for child in ast.iter_child_nodes(node):
            yield from _strings(child)


def messages():
    """One that only begins with an option speaks of what the user has given."""
    paths = (path for path in sorted((ROOT / "fsdpconv").rglob("*.py")) if "cli" not in path.parts[-2:])
    paths = (path for path in paths if path.name != "options.py")  # Like cli/, it has the help.
    texts = (text for path in paths for text in _strings(ast.parse(path.read_text())))
    return [text for text in texts if _MENTION.search(text.lstrip(), 1)]
