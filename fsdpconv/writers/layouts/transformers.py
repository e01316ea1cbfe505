"""The folder that transformers' from_pretrained opens."""

from fsdpconv.model import side_files
from fsdpconv.pipeline.job import Job
from fsdpconv.pipeline.weights import Kind, Weights
from fsdpconv.writers.layouts.layout import Layout
from fsdpconv.writers.layouts.safetensors_files import shards_and_index
from fsdpconv.writers.plan import PlannedFile


def _weight_files(weights: Weights, job: Job, max_shard_size: int) -> list[PlannedFile]:
    return shards_and_index("model", weights.tensors, max_shard_size)


def _side_files(weights: Weights, job: Job) -> dict[str, side_files.SideFile]:
    if weights.kind is Kind.TRAINING_STATE:
        return {}
    return side_files.collect(job.folders, weights.config, job.notes)


TRANSFORMERS = Layout(lambda weights: True, _weight_files, _side_files)
