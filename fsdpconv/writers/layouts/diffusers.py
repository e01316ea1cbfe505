"""The folder of one diffusers model, and the file that a pipeline's load_lora_weights opens."""

import json
import re
from typing import Any

from fsdpconv.companions.collection import config_file
from fsdpconv.companions.file import Companions
from fsdpconv.model import pipelines
from fsdpconv.model.config import Library
from fsdpconv.model.side_files import CONFIG
from fsdpconv.pipeline.job import Job
from fsdpconv.pipeline.weights import Weights
from fsdpconv.text import some
from fsdpconv.transforms.lora.settings import DIFFUSERS_FILE, DIFFUSERS_METADATA
from fsdpconv.transforms.lora.split import PREFIX
from fsdpconv.writers.layouts.layout import DIFFUSERS_STEM, Layout
from fsdpconv.writers.layouts.safetensors_files import one_file, shards_and_index
from fsdpconv.writers.plan import PlannedFile

_COMPONENT = re.compile(r"(unet|transformer|text_encoder)(_[0-9])?")


def _applies(weights: Weights) -> bool:
    return weights.config is not None and weights.config.library is Library.DIFFUSERS


def _weight_files(weights: Weights, job: Job, max_shard_size: int) -> list[PlannedFile]:
    return shards_and_index(DIFFUSERS_STEM, weights.tensors, max_shard_size)


def _companions(weights: Weights, job: Job) -> Companions:
    assert weights.config is not None
    return {CONFIG: config_file(weights.config, job.folders)}


def component_name(weights: Weights, job: Job) -> str | None:
    """What a pipeline calls the model; None if it is no part of one."""
    folder = job.base.folder if job.base else None
    if folder and _COMPONENT.fullmatch(folder.name) and (_applies(weights) or pipelines.is_pipeline(folder.parent)):
        return folder.name
    if weights.config is None or not _applies(weights):
        return None
    return "unet" if "UNet" in weights.config.class_name else "transformer"


def lora_file(weights: Weights, settings: dict[str, Any], component: str, job: Job) -> PlannedFile:
    """Without the settings in its header, diffusers would take alpha to equal the rank."""
    tensors = {f"{component}.{name.removeprefix(PREFIX)}": tensor for name, tensor in weights.tensors.items()}
    if others := [name for name in tensors if "lora" not in name]:
        job.notes.warn(
            f"load_lora_weights takes LoRA alone, and this adapter also has {some(others, 2)}. Open it with "
            "PeftModel.from_pretrained, or use --lora merge."
        )
    packed = {f"{component}.{key}": value for key, value in settings.items()}
    return one_file(DIFFUSERS_FILE, tensors, {DIFFUSERS_METADATA: json.dumps(packed, sort_keys=True)})


DIFFUSERS = Layout(_applies, _weight_files, _companions)
