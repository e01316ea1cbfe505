"""The four stages in a row, for a job that does nothing between them."""

from fsdpconv.job import Job
from fsdpconv.pipeline.finish import Goal, finish
from fsdpconv.pipeline.read import read
from fsdpconv.pipeline.resolve import resolve
from fsdpconv.pipeline.results import Result
from fsdpconv.pipeline.validate import validate
from fsdpconv.pipeline.values import report_moments, report_values


def prepare(job: Job, goal: Goal = Goal.PUBLISHING) -> Result:
    """Decides all about the result, whose tensors are lazy. It reads only tied copies, replicas and some samples."""
    weights = read(job)
    weights, resolved = resolve(weights, job)
    summary = validate(weights, resolved, job)
    return finish(weights, resolved, summary, job, goal)


def verify_source(result: Result, job: Job) -> None:
    """Call once the tensors have been read, and before the commit: it refuses what only the values could show."""
    job.open_files.crcs.finish()
    job.open_files.require_unchanged()
    report_values(result, result.resolved, job, job.notes)
    report_moments(result.moments, job.notes)
    job.notes.enforce()
