"""The folder that transformers' from_pretrained opens."""

from fsdpconv.job import Job
from fsdpconv.pipeline.results import Result
from fsdpconv.writers.layouts.layout import Layout
from fsdpconv.writers.layouts.safetensors_files import shards_and_index
from fsdpconv.writers.layouts.sentence_transformers import split_modules
from fsdpconv.writers.plan import PlannedFile


def _weight_files(result: Result, job: Job, max_shard_size: int) -> list[PlannedFile]:
    tensors, modules = split_modules(result)
    return [*modules, *shards_and_index("model", tensors, max_shard_size)]


TRANSFORMERS = Layout(lambda result: True, _weight_files)
