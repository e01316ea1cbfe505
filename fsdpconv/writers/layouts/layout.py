"""What a layout is, and the file names that the libraries share."""

from collections.abc import Callable, Collection
from typing import NamedTuple

from fsdpconv.job import Job
from fsdpconv.lora.settings import DIFFUSERS_FILE
from fsdpconv.pipeline.results import Result
from fsdpconv.regexes import regex
from fsdpconv.writers.plan import PlannedFile

INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"
ADAPTER = "adapter_model.safetensors"
ADAPTER_CONFIG = "adapter_config.json"
DIFFUSERS_STEM = "diffusion_pytorch_model"
DIFFUSERS_SINGLE = f"{DIFFUSERS_STEM}.safetensors"
DIFFUSERS_INDEX = f"{DIFFUSERS_SINGLE}.index.json"
ENTRY_POINTS = (SINGLE, DIFFUSERS_SINGLE, ADAPTER, DIFFUSERS_FILE, INDEX, DIFFUSERS_INDEX, ADAPTER_CONFIG)
_SHARD = regex(r"model-[0-9]+-of-[0-9]+\.safetensors")
# With variants such as diffusion_pytorch_model.fp16.safetensors, which many scripts ask for first.
_DIFFUSERS_WEIGHTS = regex(rf"{DIFFUSERS_STEM}[\w.-]*\.safetensors(\.index(\.\w+)?\.json)?")
_MISTRALS_WEIGHTS = regex(r"consolidated.*\.safetensors(\.index\.json)?")


class Layout(NamedTuple):
    """One library's folder."""

    applies: Callable[[Result], bool]
    weight_files: Callable[[Result, Job, int], list[PlannedFile]]
    """The weights, and what describes them, in shards of at most the given size where the library allows."""


def in_mistrals_format(names: Collection[str]) -> list[str]:
    """vLLM prefers these weights to ours, and their params.json to config.json."""
    weights = [name for name in names if _MISTRALS_WEIGHTS.fullmatch(name)]
    return [*weights, "params.json"] if weights and "params.json" in names else weights


def is_weight_file(name: str) -> bool:
    """Whether a file belongs to a weight set such as we write. A stale adapter config would be loaded, so it does."""
    return name in ENTRY_POINTS or bool(_SHARD.fullmatch(name) or _DIFFUSERS_WEIGHTS.fullmatch(name))
