"""push."""

from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Unpack

from fsdpconv.api.arguments import check_threads, shard_size
from fsdpconv.api.conversion import vouch
from fsdpconv.hub.contents import is_converted, model_files
from fsdpconv.hub.sink import HubSink
from fsdpconv.hub.upload import ADVISED_FILES, Commit, Target, require_within_limits
from fsdpconv.model.side_files import CONFIG
from fsdpconv.notes import Notes
from fsdpconv.parallel import Progress, ThreadPool
from fsdpconv.pipeline import steps
from fsdpconv.pipeline.job import open_job, refuse_warnings
from fsdpconv.pipeline.options import Options, ReadOptions, Sources, parse_options, source_list
from fsdpconv.storage.open_files import OpenFiles
from fsdpconv.writers.layouts.folder import plan_folder
from fsdpconv.writers.sinks.sink import deliver

_USUAL_SHARD = 5 * 10**9


@dataclass(frozen=True)
class Pushed:
    repo_id: str
    url: str | None
    """The repository, branch or pull request; None for a dry run."""
    dry_run: bool
    files: list[str]
    bytes: int
    removed: list[str]
    notes: list[str]
    warnings: list[str]
    verdict: str = ""
    """For a checkpoint that was converted on the way: which class opens the result, and how that was checked."""
    config_changes: list[str] = field(default_factory=list)


def push(
    folder: Sources,
    repo_id: str,
    *,
    public: bool = False,
    revision: str | None = None,
    create_pr: bool = False,
    message: str | None = None,
    dry_run: bool = False,
    max_shard_size: int | str | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
    **reading: Unpack[ReadOptions],
) -> Pushed:
    """Upload a converted folder, or convert any checkpoint on the way, in one commit, as `fsdpconv push` does."""
    target = Target(repo_id, public, revision, create_pr, message or "Upload model")
    target.validate()
    options, paths, notes = parse_options(reading), source_list(folder), Notes()
    largest_shard = None if max_shard_size is None else shard_size(max_shard_size)
    check_threads(threads)
    is_as_it_is = len(paths) == 1 and not largest_shard and not replace(options, strict=False).as_words()
    with OpenFiles() as open_files:
        if is_as_it_is and is_converted(place := open_files.place(paths[0])):
            sizes = {name: (place / name).open().size for name in model_files(place, notes)}
            return _push_files(Path(str(place)), sizes, target, dry_run, options, notes)
        job = open_job(paths, options, open_files, notes)
        weights = steps.run(job)
        # The Hub advises against commits of many files, which time out.
        usual = max(_USUAL_SHARD, sum(tensor.nbytes for tensor in weights.tensors.values()) * 5 // (4 * ADVISED_FILES))
        plan = plan_folder(weights, job, largest_shard or usual, None, ())
        sink = HubSink(target, plan, ThreadPool(threads, progress, remote=open_files.has_remote), notes)
        job.refuse_warnings()
        sink.rehearse()
        if not dry_run:
            job.begin_checking()
            deliver(plan, sink, notes, partial(vouch, job, weights))
            open_files.ledger.tell(notes)
    names, size = sorted(plan.names), sum(file.size for file in plan.files)
    changes = list(weights.config.changes) if weights.config and CONFIG in names else []
    return Pushed(
        repo_id, sink.url, dry_run, names, size, sink.removed, notes.decisions, notes.warnings, weights.verdict, changes
    )


def _push_files(
    folder: Path, sizes: dict[str, int], target: Target, dry_run: bool, options: Options, notes: Notes
) -> Pushed:
    require_within_limits(sizes)
    url, removed = None, list[str]()
    refuse_warnings(options, notes)
    if not dry_run:
        commit = Commit(target, list(sizes), notes)
        refuse_warnings(options, notes)
        commit.add({name: folder / name for name in sizes})
        url, removed = commit.finish(), commit.removed
    return Pushed(
        target.repo_id, url, dry_run, list(sizes), sum(sizes.values()), removed, notes.decisions, notes.warnings
    )
