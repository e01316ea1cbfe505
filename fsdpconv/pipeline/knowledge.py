"""Who can be asked about a job's model."""

from fsdpconv.fit.authorities import InstalledDiffusers, InstalledTransformers
from fsdpconv.fit.knowledge import Knowledge
from fsdpconv.model import side_files
from fsdpconv.model.config import Config, Library
from fsdpconv.pipeline.job import Job
from fsdpconv.pipeline.weights import Weights


def knowledge_of(weights: Weights, job: Job) -> Knowledge | None:
    """None if there is neither a config nor a base model with weights."""
    options, base = job.options, job.base_tensors()
    if weights.config is None and not base:
        return None
    config = weights.config or Config({}, {}, str(options.model), beside_checkpoint=False)
    base_config = side_files.find_config([each for each in job.folders if not each.beside_checkpoint])
    installed = InstalledTransformers(job.home_of(config), trust_remote_code=options.trust_remote_code)
    return Knowledge(
        config,
        InstalledDiffusers() if config.library is Library.DIFFUSERS else installed,
        base,
        job.base.name if job.base else "",
        base_config.fields if base_config else {},
    )
