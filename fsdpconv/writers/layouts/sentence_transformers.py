"""The weights of the modules that sentence-transformers keeps in folders of their own."""

from collections import defaultdict

from fsdpconv.pipeline.results import Result
from fsdpconv.tensors.lazy import Tensors
from fsdpconv.writers.layouts.layout import SINGLE
from fsdpconv.writers.layouts.safetensors_files import one_file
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
