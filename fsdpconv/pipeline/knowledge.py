"""Who can be asked about a job's model."""

from fsdpconv.job import Job
from fsdpconv.matching.matcher import Knowledge
from fsdpconv.matching.sources import BaseHeaders, InstalledTransformers
from fsdpconv.model.config import Config
from fsdpconv.model.quantization import quantized_modules
from fsdpconv.weights import Weights


def knowledge_of(weights: Weights, job: Job) -> Knowledge | None:
    """None if there is neither a config nor a base model with weights."""
    options, base = job.options, job.base_tensors()
    if weights.config is None and not base:
        return None
    config = weights.config or Config({}, {}, str(options.model), beside_checkpoint=False)
    transformers = InstalledTransformers(job.home_of(config), trust_remote_code=options.trust_remote_code)
    has_headers = job.base and base and not quantized_modules(base)
    headers = BaseHeaders(base, job.base.name, job.base_config) if job.base and has_headers else None
    return Knowledge(config, transformers, headers)
