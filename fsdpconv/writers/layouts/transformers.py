"""The folder that transformers' from_pretrained opens, with the modules that sentence-transformers adds to it."""

from collections import defaultdict

from fsdpconv.job import Job
from fsdpconv.pipeline.results import Result
from fsdpconv.tensors.lazy import Tensors
from fsdpconv.writers.layouts.layout import SINGLE, Layout
from fsdpconv.writers.layouts.safetensors_files import one_file, shards_and_index
from fsdpconv.writers.plan import PlannedFile


def split_modules(result: Result) -> tuple[Tensors, list[PlannedFile]]:
    """The transformer's own tensors, and a file for each module that has some."""
    later = result.resolved.modules.tensors.keys() if result.resolved.modules else ()
    modules: dict[str, Tensors] = defaultdict(dict)
    for name in later:
        folder, _, own_name = name.rpartition("/")
        modules[folder][own_name] = result.tensors[name]
    files = [one_file(f"{folder}/{SINGLE}", tensors) for folder, tensors in modules.items()]
    return {name: tensor for name, tensor in result.tensors.items() if name not in later}, files


def _weight_files(result: Result, job: Job, max_shard_size: int) -> list[PlannedFile]:
    tensors, modules = split_modules(result)
    return [*modules, *shards_and_index("model", tensors, max_shard_size)]


TRANSFORMERS = Layout(lambda result: True, _weight_files)
