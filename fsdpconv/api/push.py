"""push."""

from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Unpack

from fsdpconv.api.arguments import check_threads, shard_size
from fsdpconv.api.conversion import verify_source
from fsdpconv.codes import Code
from fsdpconv.job import open_job
from fsdpconv.model.folders import CONFIG
from fsdpconv.notes import Notes
from fsdpconv.options import Options, ReadOptions, Sources, parse_options, source_list
from fsdpconv.parallel import Progress, ThreadPool
from fsdpconv.pipeline import steps
from fsdpconv.pipeline.ties import drop_tied_copies
from fsdpconv.pipeline.values import read_through, report_values
from fsdpconv.pipeline.verdict import Summary
from fsdpconv.storage.open_files import OpenFiles
from fsdpconv.writers.layouts.folder import plan_folder
from fsdpconv.writers.sinks.hub.contents import CARD, is_converted, model_files
from fsdpconv.writers.sinks.hub.sink import HubSink
from fsdpconv.writers.sinks.hub.upload import ADVISED_FILES, Commit, Target, require_within_limits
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
    """Which class opens the result, and how that was checked."""
    config_changes: list[str] = field(default_factory=list)
    loads: bool | None = None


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
    options, paths = parse_options(reading), source_list(folder)
    notes = Notes(options.policy)
    largest_shard = None if max_shard_size is None else shard_size(max_shard_size)
    check_threads(threads)
    is_as_it_is = len(paths) == 1 and not largest_shard and not replace(options, strict=False, allow=()).as_words()
    with OpenFiles() as open_files:
        if is_as_it_is and is_converted(place := open_files.place(paths[0])):
            files = model_files(place, notes)
            sizes = {
                name: len(each) if isinstance(each, bytes) else each.stat().st_size for name, each in files.items()
            }
            require_within_limits(sizes)
            pool = None if dry_run else ThreadPool(threads)
            as_it_is = _verdict_as_it_is(paths[0], options, open_files, notes, pool)
            return _push_files(files, sizes, target, dry_run, as_it_is, notes)
        job = open_job(paths, options, open_files, notes)
        weights = steps.run(job)
        notes.enforce()
        # The Hub advises against commits of many files, which time out.
        usual = max(_USUAL_SHARD, sum(tensor.nbytes for tensor in weights.tensors.values()) * 5 // (4 * ADVISED_FILES))
        plan = plan_folder(weights, job, largest_shard or usual, None, ())
        sink = HubSink(target, plan, ThreadPool(threads, progress, remote=open_files.has_remote), notes)
        notes.enforce()
        sink.dry_run()
        if not dry_run:
            job.begin_checking()
            deliver(plan, sink, notes, partial(verify_source, job, weights))
            open_files.crcs.tell(notes)
    names, size = sorted(plan.names), sum(file.size for file in plan.files)
    changes = list(map(str, weights.config.changes)) if weights.config and CONFIG in names else []
    verdict, loads = str(weights.verdict), notes.decision.loads(weights.verdict.loads)
    return Pushed(
        repo_id, sink.url, dry_run, names, size, sink.removed, notes.decisions, notes.warnings, verdict, changes, loads
    )


def _verdict_as_it_is(
    folder: str, options: Options, open_files: OpenFiles, notes: Notes, pool: ThreadPool | None
) -> Summary:
    """A folder of safetensors may come from anywhere, so it is judged as a checkpoint is. With a `pool`, values too."""
    job = open_job(folder, options, open_files, Notes(quiet=True))
    weights = steps.run(job, skip=[drop_tied_copies])
    # What the folder lacks, the repository may have.
    notes.add(each for each in job.notes.problems if each.code not in (Code.NO_CONFIG, Code.NO_TOKENIZER))
    changes = [each for each in (weights.config.changes if weights.config else ()) if "dtype" not in each.path[-1]]
    if weights.stored_naming.foreign or (weights.fit and weights.fit.spelling.prefix.removed) or changes:
        reason = f"config.json needs {changes[0]}" if changes else "it has other names"
        notes.report(
            Code.UNCONVERTED,
            f"{folder} does not load as it is: {reason}.",
            "Convert it with `fsdpconv to-safetensors`, and push the result.",
        )
    notes.enforce()
    if pool:
        read_through(weights.tensors, pool)
        report_values(weights, notes)
    return weights.verdict


def _push_files(
    files: dict[str, bytes | Path], sizes: dict[str, int], target: Target, dry_run: bool, verdict: Summary, notes: Notes
) -> Pushed:
    url, removed = None, list[str]()
    notes.enforce()
    if not dry_run:
        card = files.get(CARD)
        commit = Commit(target, list(sizes), notes, card if isinstance(card, bytes) else None)
        commit.add(files)
        url, removed = commit.finish(), commit.removed
    return Pushed(
        target.repo_id,
        url,
        dry_run,
        list(sizes),
        sum(sizes.values()),
        removed,
        notes.decisions,
        notes.warnings,
        str(verdict),
        loads=notes.decision.loads(verdict.loads),
    )
