"""Stage 4: makes the tensors and the config what will be written, and gathers the files that go beside them."""

from dataclasses import replace
from enum import Enum, auto

from fsdpconv.job import Job
from fsdpconv.lora.merged import forget_factors
from fsdpconv.matching.match import Match
from fsdpconv.model import transformers4
from fsdpconv.model.assets.file import Assets
from fsdpconv.model.config import Config, Library
from fsdpconv.pipeline.assets import gather_assets
from fsdpconv.pipeline.casting import main_dtype, too_large_for_fp16
from fsdpconv.pipeline.precision import settle_precision
from fsdpconv.pipeline.prediction_layers import settle_prediction_layers
from fsdpconv.pipeline.results import Resolved, Result
from fsdpconv.pipeline.ties import drop_tied_copies
from fsdpconv.pipeline.values import watch_values
from fsdpconv.tensors.dtypes import F16, F32, DType
from fsdpconv.text import some
from fsdpconv.weights import Kind, Summary, Weights


class Goal(Enum):
    PUBLISHING = auto()
    STATE_DICT = auto()
    """It has a tied tensor under all its names, and no other files."""
    TRAINING = auto()
    """It has both all the names and the files."""


def finish(weights: Weights, resolved: Resolved, summary: Summary, job: Job, goal: Goal = Goal.PUBLISHING) -> Result:
    as_state_dict = goal is Goal.STATE_DICT
    is_folder = weights.kind is not Kind.TRAINING_STATE and not as_state_dict
    if is_folder and weights.kind is Kind.MODEL:
        weights = settle_prediction_layers(weights, resolved, job)
    if is_folder and weights.kind is Kind.MODEL and job.reads_weights:
        weights = drop_tied_copies(weights, resolved, job, keeps_names=goal is Goal.TRAINING)
    weights, dtype = settle_precision(weights, resolved, job)
    if weights.config and weights.kind in (Kind.MODEL, Kind.PEFT_STATE) and weights.config.library is not Library.OTHER:
        weights = replace(weights, config=_updated(weights.config, weights, dtype, job))
    if is_folder and weights.kind is Kind.MODEL and weights.config and weights.config.library is Library.TRANSFORMERS:
        weights = replace(weights, config=_for_other_readers(weights.config, resolved.match, job))
    assets: Assets = {}
    if is_folder:
        weights, assets = gather_assets(weights, resolved, job)
    if job.reads_weights or as_state_dict:
        weights = watch_values(weights)
    forget_factors()
    return Result(**vars(weights), resolved=resolved, summary=summary, assets=assets)


def _updated(config: Config, weights: Weights, requested: DType | None, job: Job) -> Config:
    config = config.without_fsdp_prefix().with_field(("transformers_weights",), None)  # It names a file of the base's.
    if config.states_quantization and not weights.quantized_modules():
        job.notes.tell("The weights are not quantized, so quantization_config was removed from config.json.")
        config = config.without_quantization()
    if config.library is not Library.TRANSFORMERS:
        return config

    if requested:
        if requested is F16 and (large := too_large_for_fp16(weights, job)):
            job.notes.tell(f"config.json says float32, since loading in float16 would make {some(large, 2)} infinite.")
            requested = F32
        return config.with_dtype(requested.torch, requested=True)
    # A quantized model's floats are mostly scales, which say nothing of the dtype that it computes in.
    if config.states_quantization or job.options.fields_set & {"dtype", "torch_dtype"}:
        return config
    stored = main_dtype(weights.tensors)
    return config.with_dtype(stored.torch, requested=False) if stored else config


def _for_other_readers(config: Config, match: Match | None, job: Job) -> Config:
    if lost := transformers4.lost_on_4(config):
        job.notes.tell(
            f"transformers 4 has no form for this {some(lost)}, so only 5 is sure to run the model as trained."
        )
    if match and match.lacks_a_level:
        job.notes.tell(
            f"The names follow those of {job.options.model}, which lack a level such as vision_model. So, like that "
            "model, the result is for transformers 5 alone."
        )
    # Engines know some classes only as they were first published, such as Kimi_K25 as KimiK25.
    published = job.base_config.class_name if job.base_config else ""
    if (
        published.replace("_", "").lower() == config.class_name.replace("_", "").lower() != ""
        and "architectures" not in job.options.fields_set
    ):
        config = config.with_field(("architectures",), [published, *config.architectures[1:]], for_serving=True)

    architecture = match.architecture if match and match.architecture.head else None
    is_tied = architecture.head in architecture.untied_as_in(config).ties if architecture else None
    restated = transformers4.restated(config, is_tied=is_tied)
    is_published = not config.beside_checkpoint or job.checkpoint.published
    is_read_alike = transformers4.needed_changes(restated) == transformers4.needed_changes(config)
    return config if is_published and is_read_alike and not job.options.set_config else restated
