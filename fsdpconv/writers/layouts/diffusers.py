"""The folder of one diffusers model, and the file that a pipeline's load_lora_weights opens."""

import json
from typing import Any

from fsdpconv.codes import Code
from fsdpconv.job import Job
from fsdpconv.lora.settings import DIFFUSERS_FILE, DIFFUSERS_METADATA
from fsdpconv.lora.split import PREFIX
from fsdpconv.model.config import Library
from fsdpconv.pipeline.results import Result
from fsdpconv.regexes import regex
from fsdpconv.text import some
from fsdpconv.writers.layouts.layout import DIFFUSERS_STEM, Layout
from fsdpconv.writers.layouts.safetensors_files import one_file, shards_and_index
from fsdpconv.writers.plan import PlannedFile

_DENOISERS = {"UNet": "unet", "Transformer": "transformer", "DiT": "transformer"}
_TEXT_ENCODER = regex(r"text_encoder(_2)?")


def _applies(result: Result) -> bool:
    return result.config is not None and result.config.library is Library.DIFFUSERS


def _weight_files(result: Result, job: Job, max_shard_size: int) -> list[PlannedFile]:
    return shards_and_index(DIFFUSERS_STEM, result.tensors, max_shard_size)


def lora_prefix(result: Result, job: Job) -> str | None:
    """What load_lora_weights calls the model; None if it loads nothing into such a one, as with a VAE or T5."""
    config = result.config
    if config and _applies(result):
        return next((prefix for word, prefix in _DENOISERS.items() if word in config.class_name), None)
    name = job.base.folder.name if job.base and job.is_in_pipeline else ""
    return name if config and config.model_type.startswith("clip") and _TEXT_ENCODER.fullmatch(name) else None


def lora_file(result: Result, settings: dict[str, Any], component: str, job: Job) -> PlannedFile:
    """Without the settings in its header, diffusers would take alpha to equal the rank."""
    tensors = {f"{component}.{name.removeprefix(PREFIX)}": tensor for name, tensor in result.tensors.items()}
    if others := [name for name in tensors if "lora" not in name]:
        job.notes.report(
            Code.FEW_LOADERS,
            f"load_lora_weights takes LoRA alone, and this adapter also has {some(others, 2)}. Open it with "
            "PeftModel.from_pretrained, or use --lora merge.",
        )
    packed = {f"{component}.{key}": value for key, value in settings.items()}
    return one_file(DIFFUSERS_FILE, tensors, {DIFFUSERS_METADATA: json.dumps(packed, sort_keys=True)})


DIFFUSERS = Layout(_applies, _weight_files)
