"""The files that transformers' tokenizers declare, and the tokenizer of each model type."""

import ast
from pathlib import Path

import transformers
from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES


def tokenizer_files():
    """By class. Read from the source, since many tokenizers cannot be imported without packages of their own."""
    files = {}
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/tokenization_*.py")):
        nodes, names = list(ast.walk(ast.parse(path.read_text()))), set()
        for node in nodes:
            is_declaration = (
                isinstance(node, ast.Assign) and "vocab_files_names" in ast.unparse(node.targets[0]).lower()
            )
            if is_declaration and isinstance(node.value, ast.Dict):
                names |= {value.value for value in node.value.values if isinstance(value, ast.Constant)}
        classes = [node.name for node in nodes if isinstance(node, ast.ClassDef) and node.name.endswith("Tokenizer")]
        for name in classes if names else ():
            files[name] = sorted({*files.get(name, ()), *(each for each in names if isinstance(each, str))})
    return files


def tokenizer_of():
    return {model_type: name for model_type, name in TOKENIZER_MAPPING_NAMES.items() if name}
