"""The files around a config that is not transformers' or diffusers', such as LeRobot's or timm's."""

from collections.abc import Iterator

from fsdpconv import jsonfile
from fsdpconv.errors import Error
from fsdpconv.model.assets.file import Asset, Assets, copy_of, streamed
from fsdpconv.model.config import Config
from fsdpconv.model.folders import Folder
from fsdpconv.regexes import regex

# Those that LeRobot and OpenCLIP open. timm and huggingface_hub's mixin need config.json alone.
_SETTINGS = regex(r"config\.json|\w+_(pre|post)processor\.json|open_clip_config\.json")
# What a setting may name, and needs: a normalizer's statistics, but no other set of weights.
_STATE = regex(r"(?!.*model(-[0-9]+-of-[0-9]+)?\.)[\w.-]+\.(safetensors|npz|npy)")


def is_surely_a_models(config: Config) -> bool:
    """LeRobot's and timm's. Any other beside a checkpoint may as well hold the settings of the run."""
    fields = config.fields.keys()
    return not config.beside_checkpoint or "type" in fields or {"architecture", "num_classes"} <= fields


def library_files(home: Folder) -> Assets:
    names = [name for name in home.names if _SETTINGS.fullmatch(name)]
    files = {name: copy_of(name, home) for name in names}
    named = {text for name in names for text in _texts_in(name, files[name]) if _STATE.fullmatch(text)}
    for name in sorted(name for name in named if (home.whole / name).is_file()):
        files[name] = streamed(home.whole / name, home.label)._replace(foreign_target=home.foreign_target(name))
    return files


def _texts_in(name: str, file: Asset) -> Iterator[str]:
    try:
        pending = (
            [jsonfile.parse(file.contents, name)] if name.endswith(".json") and isinstance(file.contents, bytes) else []
        )
    except Error:  # It is only copied.
        return
    while pending:
        value = pending.pop()
        if isinstance(value, str):
            yield value
        elif isinstance(value, dict | list):
            pending += value.values() if isinstance(value, dict) else value
