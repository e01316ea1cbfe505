"""The folder of a library that we know only by its config.json, such as LeRobot or timm."""

import sys

from fsdpconv.companions.collection import collect
from fsdpconv.companions.file import Companions
from fsdpconv.model.base_hints import advice_on_base
from fsdpconv.model.config import Config, Library
from fsdpconv.pipeline.job import Job
from fsdpconv.pipeline.weights import Weights
from fsdpconv.writers.layouts.layout import Layout
from fsdpconv.writers.layouts.safetensors_files import shards_and_index
from fsdpconv.writers.plan import PlannedFile


def _applies(weights: Weights) -> bool:
    return weights.config is not None and weights.config.library is Library.OTHER and weights.embedding is None


def _is_surely_a_models(config: Config) -> bool:
    """LeRobot's and timm's. Any other beside a checkpoint may as well hold the settings of the run."""
    fields = config.fields.keys()
    return not config.beside_checkpoint or "type" in fields or {"architecture", "num_classes"} <= fields


def _weight_files(weights: Weights, job: Job, max_shard_size: int) -> list[PlannedFile]:
    """Such libraries open model.safetensors, and know no shards."""
    assert weights.config is not None
    return shards_and_index(
        "model", weights.tensors, sys.maxsize if _is_surely_a_models(weights.config) else max_shard_size
    )


def _companions(weights: Weights, job: Job) -> Companions:
    assert weights.config is not None
    if not _is_surely_a_models(weights.config) and weights.fit is None:
        job.notes.warn(
            f"config.json in {weights.config.origin} has no model_type, so transformers cannot open the result. "
            f"If it is meant for transformers: {advice_on_base(job.folders)}"
        )
    return collect(job.folders, weights.config, job.notes, job.tokenizer)


OTHER_LIBRARY = Layout(_applies, _weight_files, _companions)
