"""The settings that a trainer stored with its weights, where they decide what the weights mean."""

import re
from typing import Any

from fsdpconv.containers.torch_file import open_torch_file
from fsdpconv.containers.unpickler import Record
from fsdpconv.model.side_files import CONFIG, Folder
from fsdpconv.readers.checkpoint import Checkpoint, dotted

# num_query_groups: 8
_YAML_SCALAR = re.compile(r"^ {0,2}(\w+): +(true|false|[0-9][0-9.e+-]*) *$", re.MULTILINE)
_MOST_YAML_BYTES = 1 << 20


def settings_of(trainer: str, checkpoint: Checkpoint, folders: list[Folder]) -> dict[str, Any]:
    beside = [folder for folder in folders if folder.beside_checkpoint]
    if trainer == "Megatron":
        return _megatron_arguments(checkpoint, beside) or _megatron_model_config(beside)
    return _olmo_core(beside) if trainer == "OLMo-core" else {}


def _megatron_arguments(checkpoint: Checkpoint, folders: list[Folder]) -> dict[str, Any]:
    """They are in common.pt, and since Megatron Core 0.19 in an item of the checkpoint."""
    items = [value for path, value in checkpoint.values.items() if dotted(path).startswith("common_state")]
    common = items[0].load() if items else None
    if common is None and folders and "common.pt" in folders[0].names:
        common = open_torch_file((folders[0].place / "common.pt").open()).root
    common = common[0] if isinstance(common, list) and common else common
    arguments = common.get("args") if isinstance(common, dict) else None
    return arguments.fields if isinstance(arguments, Record) else arguments if isinstance(arguments, dict) else {}


def _megatron_model_config(folders: list[Folder]) -> dict[str, Any]:
    """Those of verl, Megatron Bridge and NeMo, which store no arguments."""
    for folder in folders:
        if "transformer_config.json" in folder.names:
            return folder.read_json("transformer_config.json")
        for name in ("run_config.yaml", "context/model.yaml"):
            if folder.has(name):
                return _scalars((folder.place / name).open().read(0, _MOST_YAML_BYTES).decode(errors="replace"))
    return {}


def _scalars(text: str) -> dict[str, Any]:
    """The plain numbers and flags near the top of a YAML file, whose other values may name classes to build."""
    found: dict[str, Any] = {}
    for name, value in _YAML_SCALAR.findall(text):
        try:
            found.setdefault(
                name, value == "true" if value.isalpha() else int(value) if value.isdigit() else float(value)
            )
        except ValueError:
            continue
    return found


def _olmo_core(folders: list[Folder]) -> dict[str, Any]:
    """From the experiment's config.json: the kinds of block and of RoPE."""
    for folder in folders:
        block = _nested(folder.read_json(CONFIG), "model", "block") if CONFIG in folder.names else None
        if isinstance(block, dict) and "name" in block:
            rope = _nested(block, "sequence_mixer", "rope", "name") or _nested(block, "attention", "rope", "name")
            return {"block": block["name"], "rope": rope}
    return {}


def _nested(node: Any, *path: str) -> Any:
    for step in path:
        node = node.get(step) if isinstance(node, dict) else None
    return node
