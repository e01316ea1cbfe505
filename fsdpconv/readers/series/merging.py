"""Makes one checkpoint of numbered files: shards are put together, and repeated tensors become copies."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace

from fsdpconv import limits
from fsdpconv.codes import Code
from fsdpconv.errors import AmbiguousError, DamagedError, Error, UnsupportedError
from fsdpconv.notes import Notes
from fsdpconv.parallel import open_each
from fsdpconv.readers.checkpoint import Checkpoint, KeyPath, Value, dotted
from fsdpconv.readers.series.file_names import is_i_of_n, names_a_rank, numbered, stated_world
from fsdpconv.readers.series.rank_file import LocalShards, RankFile
from fsdpconv.storage.base import Place
from fsdpconv.tensors.assembled import Piece, assemble
from fsdpconv.tensors.computed import Reduced
from fsdpconv.tensors.copies import CopyKind, merge_replicas, one_or_copies
from fsdpconv.tensors.lazy import LazyTensor, Shape, Unreadable
from fsdpconv.text import rank_list, some

_SAVE_EVERY_RANK = "Every rank must save a file of its own, or all must call torch.distributed.checkpoint.save."
STEP_KEYS = ("step", "steps", "global_step", "iteration", "iter_num", "epoch", "num_updates")


def load_each(places: list[Place], load: Callable[[Place], RankFile]) -> tuple[list[RankFile], list[Error]]:
    """The files that open, in numeric order, and why the others do not."""

    def attempt(entry: tuple[int, Place]) -> RankFile | Error:
        try:
            return replace(load(entry[1]), rank=entry[0])
        except DamagedError as error:
            return error

    outcomes = open_each(attempt, numbered(places), remote=places[0].remote)
    problems = [each for each in outcomes if isinstance(each, Error)]
    if len(problems) == len(outcomes):
        raise problems[0]
    return [each for each in outcomes if isinstance(each, RankFile)], problems


def merge(format: str, files: list[RankFile], problems: list[Error], notes: Notes) -> Checkpoint:
    sharded = any(file.sharded for file in files)
    world = _number_by_metadata(files) if sharded else 0
    files.sort(key=lambda file: file.rank)
    checkpoint = Checkpoint(format, files=len(files), problems=problems)
    checkpoint.tensors = _merge_tensors(files, CopyKind.BESIDE_SHARDS if sharded else CopyKind.UNKNOWN, notes)
    for file in files:
        for path, value in file.values.items():
            known = checkpoint.values.setdefault(path, Value([], value.hides_tensors))
            known.loaders += value.loaders
        checkpoint.module_order = file.module_order | checkpoint.module_order
        checkpoint.rank_files[file.rank] = str(file.place)
    if sharded or names_a_rank(files[0].place):
        checkpoint.ranks = max(world, len(files), stated_world(files[0].place.name))
    if not problems:
        problems += _missing_ranks(checkpoint, files, notes) if sharded else _gaps(checkpoint, files)
        problems += _mixed_steps(checkpoint) if checkpoint.ranks else []
    return checkpoint


def _merge_tensors(files: list[RankFile], kind: CopyKind, notes: Notes) -> dict[KeyPath, LazyTensor]:
    """`kind` is what a plain tensor is if several files have it."""
    by_path: dict[KeyPath, list[tuple[int, LazyTensor | LocalShards]]] = defaultdict(list)
    for file in files:
        for path, tensor in file.tensors.items():
            by_path[path].append((file.rank, tensor))
        limits.enforce(len(by_path), limits.TENSORS, "tensors", file.place)
    tensors = {}
    for path, found in by_path.items():
        plain = [(rank, tensor) for rank, tensor in found if isinstance(tensor, LazyTensor)]
        if len(plain) == len(found):
            tensors[path] = one_or_copies(plain, kind)
        else:
            tensors[path] = _join_shards(dotted(path), found, notes)
    return tensors


def _number_by_metadata(files: list[RankFile]) -> int:
    """Replace the ranks in the file names by those inside the files, and return the world size."""
    world = 0
    claimed: dict[int, RankFile] = {}
    schemes: dict[KeyPath, tuple[RankFile, str]] = {}
    for file in files:
        for path, tensor in file.tensors.items():
            if isinstance(tensor, LocalShards) and not tensor.error:
                scheme = f"{tensor.dtype} {list(tensor.shape)} on {tensor.scheme}"
                first, expected = schemes.setdefault(path, (file, scheme))
                if scheme != expected:
                    raise DamagedError(
                        f"{first.place} and {file.place} are from different runs: {dotted(path)} is {expected} in "
                        f"the first, and {scheme} in the second. Keep each run's files in a folder of their own; "
                        "a file that another run overwrote is lost.",
                        Code.MIXED_RANKS,
                    )
        for membership in file.memberships():
            file.rank, world = membership.rank, max(world, membership.world)
        if claimed.setdefault(file.rank, file) is not file:
            raise AmbiguousError(
                f"{claimed[file.rank].place} and {file.place} were both saved by rank {file.rank}, so they are from "
                "different runs or steps. Pass the files of one as SRC."
            )
    return world


def _join_shards(name: str, found: list[tuple[int, LazyTensor | LocalShards]], notes: Notes) -> LazyTensor:
    shards = [(rank, local) for rank, local in found if isinstance(local, LocalShards)]
    first = next((local for _, local in shards if not local.error), shards[0][1])
    errors = [local.error for _, local in shards if local.error]
    if len(shards) < len(found):
        errors.append(
            DamagedError(f"{name} is sharded in some files and whole in others: they are from different runs.")
        )
    if errors:
        return Unreadable(first.dtype, first.shape, errors[0])
    if first.order_in_doubt:
        notes.report(
            Code.ROW_ORDER,
            "These DTensors are cut twice along one dimension by a torch older than 2.5. With FSDP2 over tensor "
            "parallelism, such a torch stored rows in another order than the placements say.",
            "Load the files in the training job, and save them with torch 2.5 or later.",
        )
    advice = f"The absent values are lost. {_SAVE_EVERY_RANK}"
    if first.is_one_expert_group:
        return _join_expert_groups(name, shards, advice)
    return assemble(name, first.dtype, first.shape, _pieces(shards), advice)


def _join_expert_groups(name: str, shards: list[tuple[int, LocalShards]], advice: str) -> LazyTensor:
    """The groups hold the experts in the order of their lowest ranks."""
    groups: dict[frozenset[int], list[tuple[int, LocalShards]]] = defaultdict(list)
    first, world = shards[0][1], 0
    for rank, local in shards:
        if local.membership is None or not local.membership.holders or not local.shape:
            error = UnsupportedError(f"{name} is one expert-parallel rank's, and does not say which. Save with DCP.")
            return Unreadable(first.dtype, first.shape, error)
        groups[local.membership.holders].append((rank, local))
        world = local.membership.world
    pieces = [
        piece._replace(offsets=(number * first.shape[0] + piece.offsets[0], *piece.offsets[1:]))
        for number, holders in enumerate(sorted(groups, key=min))
        for piece in _pieces(groups[holders])
    ]
    count = world // len(next(iter(groups)))
    return assemble(name, first.dtype, (count * first.shape[0], *first.shape[1:]), pieces, advice)


def _pieces(shards: list[tuple[int, LocalShards]]) -> list[Piece]:
    """One piece for each box. Under a Partial placement, a box that lacks one of its terms is left out."""
    by_term: dict[Shape, list[Piece]] = defaultdict(list)
    for rank, local in shards:
        by_term[local.term] += [Piece(corner, tensor, rank) for corner, tensor in local.boxes]
    by_box: dict[tuple[Shape, Shape], list[Piece]] = defaultdict(list)
    for pieces in by_term.values():
        for piece in merge_replicas(pieces):
            by_box[piece.offsets, piece.tensor.shape].append(piece)
    partial = next((local for _, local in shards if local.reduction), None)
    if partial is None or partial.reduction is None:
        return [terms[0] for terms in by_box.values()]
    return [
        terms[0]._replace(tensor=Reduced([term.tensor for term in terms], partial.reduction))
        for terms in by_box.values()
        if len(terms) == partial.terms
    ]


def _missing_ranks(checkpoint: Checkpoint, files: list[RankFile], notes: Notes) -> list[Error]:
    absent = set(range(checkpoint.ranks or 0)) - {file.rank for file in files}
    if not absent:
        return []
    groups = {membership.holders for file in files for membership in file.memberships()}
    # A rank on no mesh that we have seen is another pipeline stage, with tensors of its own.
    accounted_for = None in groups or absent <= frozenset().union(*filter(None, groups))
    if accounted_for and not any(isinstance(tensor, Unreadable) for tensor in checkpoint.tensors.values()):
        notes.report(
            Code.ABSENT_RANK,
            f"No file of {rank_list(absent)} was found, but the others hold all of every tensor that they name.",
        )
        return []
    return [_incomplete(files, absent, checkpoint.ranks or 0)]


def _gaps(checkpoint: Checkpoint, files: list[RankFile]) -> list[Error]:
    """Plain files say nothing of the others, so go by their numbers."""
    repeats = Counter(path for file in files for path in file.tensors)
    # Files with the same names are whole copies or flat slices, and are judged once it is known which.
    if min(repeats.values(), default=len(files)) == len(files) or is_i_of_n(files[0].place.name):
        return []
    lowest = 0 if checkpoint.ranks else min(files[0].rank, 1)
    limits.enforce(files[-1].rank, limits.RANKS, "ranks", files[-1].place)
    expected = range(lowest, max(files[-1].rank + 1, stated_world(files[0].place.name)))
    absent = set(expected) - {file.rank for file in files}
    return [_incomplete(files, absent, len(expected))] if absent else []


def _incomplete(files: list[RankFile], absent: set[int], world: int) -> Error:
    return DamagedError(
        f"The checkpoint is incomplete: {len(files)} of {world} rank files found ({some(f.place for f in files)}); "
        f"missing: {rank_list(absent)}. If each node saved to its own disk, pass every node's folder as SRC. If the "
        f"files were never written, their shards are lost. {_SAVE_EVERY_RANK}",
        Code.INCOMPLETE,
    )


def _mixed_steps(checkpoint: Checkpoint) -> list[Error]:
    for path, value in checkpoint.values.items():
        if path and path[-1] in STEP_KEYS and len(path) <= 2:
            steps = [load() for load in value.loaders]
            if all(type(step) is int for step in steps) and len(set(steps)) > 1:
                files = checkpoint.rank_files.values()
                seen = {step: f"{step} in {file}" for step, file in zip(steps, files, strict=False)}
                return [
                    DamagedError(
                        f"The rank files are from different steps: {dotted(path)} is {some(seen.values())}. The job "
                        "probably died while overwriting them; use a checkpoint whose files are all from one step.",
                        Code.MIXED_RANKS,
                    )
                ]
    return []
