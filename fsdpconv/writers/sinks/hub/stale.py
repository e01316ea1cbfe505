"""What a push does about the files of the model that the repository held before."""

from collections.abc import Collection

from fsdpconv.codes import Code
from fsdpconv.lora.settings import DIFFUSERS_FILE
from fsdpconv.model.assets.collection import is_asset
from fsdpconv.model.assets.tokenizer import is_tokenizer_file
from fsdpconv.model.folders import CONFIG
from fsdpconv.notes import Notes
from fsdpconv.text import some
from fsdpconv.writers.layouts.layout import ADAPTER, ADAPTER_CONFIG, in_mistrals_format, is_weight_file

_OF_AN_ADAPTER = (ADAPTER, ADAPTER_CONFIG, DIFFUSERS_FILE)


def stale_files(existing: Collection[str], new: Collection[str], notes: Notes) -> list[str]:
    """Those to remove, because they would stay in force. Any that stay and may matter are warned of."""
    old = sorted(name for name in existing if name not in new)
    is_adapter = all(name in _OF_AN_ADAPTER for name in new if is_weight_file(name))
    has_tokenizer = any(is_tokenizer_file(name) and "template" not in name for name in new)

    mistrals = in_mistrals_format(old)

    def is_replaced(name: str) -> bool:
        if is_weight_file(name) or name in mistrals:  # A stale model.safetensors would silently override the new index.
            return not is_adapter or name in _OF_AN_ADAPTER
        if is_tokenizer_file(name):
            return has_tokenizer and not is_adapter
        return is_asset(name) and CONFIG in new and not is_adapter

    stale = list(filter(is_replaced, old))
    kept = [name for name in old if name not in stale]
    if model := [name for name in kept if is_weight_file(name) or name in mistrals]:
        notes.report(
            Code.OLDER_MODEL,
            f"The repository holds a whole model ({some(model, 2)}), and from_pretrained would put the adapter on top "
            "of that one.",
            "Unless it is the adapter's base, push to another repository.",
        )
    others = [name for name in kept if name.startswith("pytorch_model") or is_asset(name)]
    if others:
        notes.report(
            Code.OLDER_FILES,
            f"The repository also holds {some(others, 12)}, which stay: they may be of an older model.",
        )
    return stale
