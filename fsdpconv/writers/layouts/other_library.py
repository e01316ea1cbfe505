"""The folder of a library that we know only by its config.json, such as LeRobot or timm."""

import sys

from fsdpconv.job import Job
from fsdpconv.model.assets.other_library import is_surely_a_models
from fsdpconv.model.config import Library
from fsdpconv.pipeline.results import Result
from fsdpconv.writers.layouts.layout import Layout
from fsdpconv.writers.layouts.safetensors_files import shards_and_index
from fsdpconv.writers.plan import PlannedFile


def _applies(result: Result) -> bool:
    return result.config is not None and result.config.library is Library.OTHER and result.resolved.modules is None


def _weight_files(result: Result, job: Job, max_shard_size: int) -> list[PlannedFile]:
    """Such libraries open model.safetensors, and know no shards."""
    assert result.config is not None
    return shards_and_index(
        "model", result.tensors, sys.maxsize if is_surely_a_models(result.config) else max_shard_size
    )


OTHER_LIBRARY = Layout(_applies, _weight_files)
