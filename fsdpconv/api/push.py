"""push."""

from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Unpack

from fsdpconv.api.arguments import check_threads, shard_size
from fsdpconv.codes import Code
from fsdpconv.job import open_job
from fsdpconv.model.folders import CONFIG
from fsdpconv.notes import Notes
from fsdpconv.options import Options, ReadOptions, Sources, parse_options, source_list
from fsdpconv.parallel import Progress, ThreadPool
from fsdpconv.pipeline.results import Result
from fsdpconv.pipeline.stages import prepare, verify_source
from fsdpconv.pipeline.values import read_through, report_values
from fsdpconv.storage.open_files import OpenFiles
from fsdpconv.text import some
from fsdpconv.weights import Kind, Summary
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
            as_it_is = _validate_as_it_is(paths[0], options, open_files, notes, pool)
            mended = _mended_for_serving(files, as_it_is, notes)
            sizes |= {name: len(contents) for name, contents in mended.items()}
            return _push_files(files | mended, sizes, target, dry_run, as_it_is.summary, notes)
        job = open_job(paths, options, open_files, notes)
        result = prepare(job)
        notes.enforce()
        # The Hub advises against commits of many files, which time out.
        usual = max(_USUAL_SHARD, sum(tensor.nbytes for tensor in result.tensors.values()) * 5 // (4 * ADVISED_FILES))
        plan = plan_folder(result, job, largest_shard or usual, None, ())
        sink = HubSink(target, plan, ThreadPool(threads, progress, remote=open_files.has_remote), notes)
        notes.enforce()
        sink.dry_run()
        if not dry_run:
            job.begin_checking()
            deliver(plan, sink, notes, partial(verify_source, result, job))
            open_files.crcs.tell(notes)
    names, size = sorted(plan.names), sum(file.size for file in plan.files)
    changes = list(map(str, result.config.changes)) if result.config and CONFIG in names else []
    summary, loads = str(result.summary), notes.decision.loads(result.summary.loads)
    return Pushed(
        repo_id, sink.url, dry_run, names, size, sink.removed, notes.decisions, notes.warnings, summary, changes, loads
    )


def _validate_as_it_is(
    folder: str, options: Options, open_files: OpenFiles, notes: Notes, pool: ThreadPool | None
) -> Result:
    """A folder of safetensors may come from anywhere, so it is judged as a checkpoint is. With a `pool`, values too."""
    job = open_job(folder, options, open_files, Notes(quiet=True))
    result = prepare(job)
    # What the folder lacks, the repository may have.
    notes.add(each for each in job.notes.problems if each.code not in (Code.NO_CONFIG, Code.NO_TOKENIZER))
    changes = [
        each
        for each in (result.config.changes if result.config else ())
        if "dtype" not in each.path[-1] and not each.for_serving
    ]
    match = result.resolved.match
    has_wrappers = job.stored_tensors.keys() != job.selection.named().keys() or (match and match.keys.prefix.removed)
    holds_lora = result.kind is Kind.MODEL and result.resolved.lora is not None
    if result.resolved.stored_naming.is_a_trainers or has_wrappers or holds_lora or changes:
        reason = f"config.json needs {changes[0]}" if changes else "it has other names"
        notes.report(
            Code.UNCONVERTED,
            f"{folder} does not load as it is: {reason}.",
            "Convert it with `fsdpconv to-safetensors`, and push the result.",
        )
    notes.enforce()
    if pool:
        read_through(result.tensors, pool)
        report_values(result, result.resolved, job, notes)
    return result


def _mended_for_serving(files: dict[str, bytes | Path], result: Result, notes: Notes) -> dict[str, bytes]:
    """The small files that a conversion would change for the sake of engines and of transformers 4."""
    is_config_changed = result.config is not None and any(change.for_serving for change in result.config.changes)
    mended = {
        name: file.contents
        for name, file in result.assets.items()
        if isinstance(file.contents, bytes)
        and file.contents != files.get(name)
        and (name != CONFIG or is_config_changed)
    }
    if mended:
        notes.tell(
            f"Sent {some(mended)} as a conversion would write that, so that every reader serves the model alike."
        )
    return mended


def _push_files(
    files: dict[str, bytes | Path], sizes: dict[str, int], target: Target, dry_run: bool, summary: Summary, notes: Notes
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
        str(summary),
        loads=notes.decision.loads(summary.loads),
    )
