"""The files that transformers' tokenizers declare."""

import ast
from pathlib import Path

import transformers


def tokenizer_files():
    """Read from the source, since many tokenizers cannot be imported without packages of their own."""
    names = set()
    for path in Path(transformers.__file__).parent.rglob("tokenization_*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            is_declaration = (
                isinstance(node, ast.Assign) and "vocab_files_names" in ast.unparse(node.targets[0]).lower()
            )
            if is_declaration and isinstance(node.value, ast.Dict):
                names |= {value.value for value in node.value.values if isinstance(value, ast.Constant)}
    return sorted(name for name in names if isinstance(name, str))
