"""The settings that a trainer stored with its weights, where they decide what the weights mean."""

from contextlib import suppress
from typing import Any

from fsdpconv import limits
from fsdpconv.containers.torch_file import open_torch_file
from fsdpconv.containers.unpickler import Record
from fsdpconv.errors import DamagedError
from fsdpconv.model.folders import CONFIG, Folder
from fsdpconv.readers.checkpoint import Checkpoint, dotted, nested

_MOST_YAML_BYTES = 4 << 20
_YAML_WORDS = {"true": True, "yes": True, "false": False, "no": False, "null": None, "~": None, "": None}


def settings_of(trainer: str, checkpoint: Checkpoint, folders: list[Folder]) -> dict[str, Any]:
    beside = [folder for folder in folders if folder.beside_checkpoint]
    match trainer:
        case "Megatron":
            return _megatron_arguments(checkpoint, beside) or _megatron_model_config(beside)
        case "OLMo-core":
            return _olmo_core(beside)
        case "litgpt":
            return _yaml(beside, "model_config.yaml")
        case "Meta" | "lingua":
            return _parameters(beside)
        case "nanoGPT":
            arguments = nested({path: each.load() for path, each in checkpoint.values.items() if "model_args" in path})
            return _dict_at(arguments, "model_args")
    return {}


def _megatron_arguments(checkpoint: Checkpoint, folders: list[Folder]) -> dict[str, Any]:
    """They are in common.pt, and since Megatron Core 0.19 in an item of the checkpoint."""
    items = [value for path, value in checkpoint.values.items() if dotted(path).startswith("common_state")]
    common = items[0].load() if items else None
    if common is None and folders and "common.pt" in folders[0].names:
        common = open_torch_file((folders[0].place / "common.pt").open()).root
    common = common[0] if isinstance(common, list) and common else common
    arguments = common.get("args") if isinstance(common, dict) else None
    fields = arguments.fields if isinstance(arguments, Record) else arguments if isinstance(arguments, dict) else {}
    return {name: value for name, value in fields.items() if _is_plain(value)}


def _is_plain(value: Any) -> bool:
    """Whether it is safe to show: a pickle can nest lists so that printing one never ends."""
    items = value[:1000] if isinstance(value, list | tuple) else [value]
    return len(items) < 1000 and all(isinstance(item, int | float | str | None) for item in items)


def _megatron_model_config(folders: list[Folder]) -> dict[str, Any]:
    """Those of verl, Megatron Bridge and NeMo, which store no arguments."""
    return (
        _json(folders, "transformer_config.json")
        or _yaml(folders, "run_config.yaml", "model")
        or _yaml(folders, "context/model.yaml", "config")
    )


def _json(folders: list[Folder], name: str) -> dict[str, Any]:
    return next((folder.read_json(name) for folder in folders if name in folder.names), {})


def _parameters(folders: list[Folder]) -> dict[str, Any]:
    """lingua nests the model's among those of the run."""
    parameters = _json(folders, "params.json")
    return _dict_at(parameters, "model") or parameters


def _yaml(folders: list[Folder], name: str, section: str | None = None) -> dict[str, Any]:
    """The plain values of one section of a YAML file, or of its top if it has no such section."""
    place = next((folder.place / name for folder in folders if folder.has(name)), None)
    if place is None:
        return {}
    import yaml

    file = place.open()
    limits.enforce(file.size, _MOST_YAML_BYTES, "the size of a YAML file", place)
    try:  # BaseLoader builds nothing that a tag names, and leaves every value as text.
        document = yaml.load(file.read(0, file.size), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        detail = " ".join(str(error).split())[:200]
        raise DamagedError(f"{place} is not valid YAML: {detail}. Correct it, or copy it again.") from error
    top = _with_merged_keys(document)
    fields = _with_merged_keys(top[section]) if section and isinstance(top.get(section), dict) else top
    return {name: _typed(value) for name, value in fields.items() if _is_plain(value)}


def _with_merged_keys(node: Any) -> dict[str, Any]:
    """A mapping with the keys that `<<: *anchor` gives it. The nearest value of each counts."""
    merged: dict[str, Any] = {}
    pending, seen = [node], set()
    while pending:
        node = pending.pop()
        if id(node) not in seen and isinstance(node, dict):
            merged = node | merged
            pending.append(node.get("<<"))
        elif id(node) not in seen and isinstance(node, list):
            pending += reversed(node)
        seen.add(id(node))
    return merged


def _typed(value: str | list[str]) -> Any:
    if isinstance(value, list):
        return [_typed(item) for item in value]
    for parse in (int, float):
        with suppress(ValueError):
            return parse(value)
    return _YAML_WORDS.get(value.lower(), value)


def _olmo_core(folders: list[Folder]) -> dict[str, Any]:
    """From the experiment's config.json. Blocks may be given by name, and are then taken as one if they agree."""
    model = _dict_at(_json(folders, CONFIG), "model")
    block = _dict_at(model, "block")
    blocks = [block] if isinstance(block.get("name"), str) else [_dict_at(block, name) for name in block]
    settings = {"embed_scale": model.get("embed_scale")} if blocks else {}
    for block in blocks:
        attention = _dict_at(block, "sequence_mixer") or _dict_at(block, "attention")
        rope = _dict_at(attention, "rope")
        own = attention | {"block": block.get("name", "default"), "rope": rope.get("name"), "theta": rope.get("theta")}
        for name in ("block", "rope"):
            own[name] = own[name] if settings.get(name, own[name]) == own[name] else "mixed"
        settings |= {
            name: value if settings.get(name, value) == value or value == "mixed" else None
            for name, value in own.items()
        }
    return settings


def _dict_at(node: Any, key: str) -> dict[str, Any]:
    inner = node.get(key) if isinstance(node, dict) else None
    return inner if isinstance(inner, dict) else {}
