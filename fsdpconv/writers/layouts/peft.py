"""The folder that PeftModel.from_pretrained opens."""

from fsdpconv import jsonfile
from fsdpconv.companions.collection import collect
from fsdpconv.companions.file import Companions
from fsdpconv.pipeline.job import Job
from fsdpconv.pipeline.weights import Kind, Weights
from fsdpconv.transforms.lora.adapter import adapter_config
from fsdpconv.writers.layouts.layout import ADAPTER, ADAPTER_CONFIG, Layout
from fsdpconv.writers.layouts.safetensors_files import one_file
from fsdpconv.writers.plan import PlannedFile


def _weight_files(weights: Weights, job: Job, max_shard_size: int) -> list[PlannedFile]:
    """PEFT reads an adapter from one file only."""
    assert weights.lora is not None
    base = job.options.model or (weights.config.fields.get("_name_or_path") if weights.config else None)
    settings = adapter_config(*weights.lora, weights.config, base or None)
    return [one_file(ADAPTER, weights.tensors), PlannedFile(ADAPTER_CONFIG, [jsonfile.render(settings)])]


def _companions(weights: Weights, job: Job) -> Companions:
    """An adapter is loaded on top of a base model, which brings the config, and can bring the tokenizer."""
    return collect(job.folders, None, job.notes, job.tokenizer)


PEFT = Layout(lambda weights: weights.kind is Kind.ADAPTER, _weight_files, _companions)
