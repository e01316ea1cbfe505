"""Finds the file of each rank, and proves that they are all there and of one step."""

from itertools import product
from typing import Any

from fsdpconv import limits
from fsdpconv.codes import Code
from fsdpconv.containers.unpickler import Record, collector_paused
from fsdpconv.errors import AmbiguousError, DamagedError, UnsupportedError, parsing
from fsdpconv.notes import Notes
from fsdpconv.parallel import open_each
from fsdpconv.readers.checkpoint import Checkpoint
from fsdpconv.readers.format import Candidate, Format
from fsdpconv.readers.megatron.joining import Rank, join_ranks
from fsdpconv.readers.pickles.format import load_file
from fsdpconv.readers.series.rank_file import RankFile
from fsdpconv.regexes import regex
from fsdpconv.storage.base import Place
from fsdpconv.text import some

# The tensor-parallel rank; then the pipeline stage and the expert-parallel rank, each only where there are several.
_FOLDER = regex(r"mp_rank_[0-9]{2,4}(_[0-9]{3,4}){0,2}")
_FILE = "model_optim_rng.pt"
_SIZES = tuple(f"{kind}_model_parallel_size" for kind in ("tensor", "pipeline", "expert"))
# Some arguments that all ranks share, and in which two runs are likely to differ.
_OF_THE_RUN = ("seed", "lr", "global_batch_size", "num_layers", "rotary_base", "norm_epsilon", "layernorm_epsilon")


def _claim(folder: Place, subfolders: list[str]) -> list[Candidate]:
    files = [folder / name / _FILE for name in sorted(subfolders) if _FOLDER.fullmatch(name)]
    files = [file for file in files if file.is_file()]
    return [Candidate(MEGATRON_RANKS, f"mp_rank_*/{_FILE}", [folder], files, True, whole_folder=True)] if files else []


def _read(candidate: Candidate, notes: Notes) -> Checkpoint:
    places: dict[str, Place] = {}
    for place in candidate.files:
        if (other := places.setdefault(place.parent.name, place)) is not place:
            raise AmbiguousError(f"{other} and {place} are both of one rank. Pass the files of one run and step.")
    with collector_paused():
        first = load_file(candidate.files[0])
        arguments = _arguments(first)
        ranks = _ranks(arguments, candidate)
        _require_all(ranks, places, candidate)
        others = [places[name] for name in ranks.values() if places[name] is not first.place]
        opened = {
            file.place.parent.name: file for file in (first, *open_each(load_file, others, remote=first.place.remote))
        }
    files = {rank: opened[name] for rank, name in ranks.items()}
    _require_one_save(list(files.values()), candidate)

    checkpoint = Checkpoint("megatron-ranks", files=len(files), ranks=len(files), ordered=False)
    with parsing(candidate):
        checkpoint.tensors = {("model", name): tensor for name, tensor in join_ranks(files, arguments).items()}
    checkpoint.values = {path: value for path, value in first.values.items() if path in (("args",), ("iteration",))}
    checkpoint.rank_files = {number: str(file.place) for number, file in enumerate(files.values())}
    return checkpoint


def _arguments(file: RankFile) -> dict[str, Any]:
    stored = file.values["args",].load() if ("args",) in file.values else None
    arguments = stored.fields if isinstance(stored, Record) else stored
    if not isinstance(arguments, dict):
        raise UnsupportedError(
            f"{file.place} lacks the run's `args`, and only those say how its tensors were cut. Load it in the "
            "training job, and save it with Megatron's torch_dist format."
        )
    return arguments


def _ranks(arguments: dict[str, Any], where: object) -> dict[Rank, str]:
    """With the name of each one's folder."""
    sizes = [arguments.get(name) or 1 for name in _SIZES]
    if not all(type(size) is int and size > 0 for size in sizes):
        raise DamagedError(f"The arguments in {where} have no valid {some(_SIZES)}.")
    slices, stages, groups = sizes
    limits.enforce(slices * stages * groups, limits.RANKS, "ranks", where)
    if arguments.get("num_experts") and arguments.get("expert_tensor_parallel_size") not in (None, slices):
        raise UnsupportedError(
            f"{where} has its experts cut for another tensor parallelism than the rest, which Megatron's per-rank "
            "files do not record. Load it in the training job, and save it with the torch_dist format."
        )
    return {
        rank: f"mp_rank_{rank.slice:02}" + f"_{rank.stage:03}" * (stages > 1) + f"_{rank.experts:03}" * (groups > 1)
        for rank in (Rank(*numbers) for numbers in product(range(stages), range(groups), range(slices)))
    }


def _require_all(ranks: dict[Rank, str], places: dict[str, Place], where: object) -> None:
    if surplus := sorted(places.keys() - set(ranks.values())):
        raise DamagedError(
            f"{where} was saved by {len(ranks)} ranks, which {some(surplus, 2)} is not among. Two runs have used this "
            "folder: move the other one's files away.",
            Code.MIXED_RANKS,
        )
    if absent := [rank for rank, name in ranks.items() if name not in places]:
        stages = {rank.stage for rank in absent} - {rank.stage for rank in ranks.keys() - set(absent)}
        cause = f", and with that all of pipeline stage {min(stages)}" if stages else ""
        raise DamagedError(
            f"{where} is incomplete: {_FILE} is missing in {some(ranks[rank] for rank in absent)}{cause}. If each node "
            "saved to its own disk, pass every node's folder as SRC. Otherwise those shards are lost.",
            Code.INCOMPLETE,
        )


def _require_one_save(files: list[RankFile], where: object) -> None:
    def step(file: RankFile) -> object:
        stored = file.values["iteration",].load() if ("iteration",) in file.values else None
        return stored if isinstance(stored, int | str) else None

    first, expected = files[0], _arguments(files[0])
    for file in files[1:]:
        names = first.place.parent.name, file.place.parent.name
        if step(file) != step(first):
            raise DamagedError(
                f"The files in {where} are from different steps: {names[0]} is at iteration {step(first)}, and "
                f"{names[1]} at {step(file)}. Use a folder whose files are all from one step.",
                Code.MIXED_RANKS,
            )
        own = _arguments(file)
        for name in (*_SIZES, *_OF_THE_RUN):
            values = [each.get(name) or 1 for each in (expected, own)]
            if all(isinstance(value, int | float) for value in values) and values[0] != values[1]:
                raise DamagedError(
                    f"The files in {where} are from different runs: {names[0]} has {name}={values[0]}, and "
                    f"{names[1]} has {values[1]}. Use the files of one.",
                    Code.MIXED_RANKS,
                )


def _read_optimizer(candidate: Candidate) -> None:
    first = candidate.files[0]
    if (first.parent / "distrib_optim.pt").is_file() or any(
        path[0] == "optimizer" for path in load_file(first).tensors
    ):
        raise UnsupportedError("Megatron keeps it in buckets, which are not read.")


MEGATRON_RANKS = Format(
    "megatron-ranks",
    lambda folder, names: [],
    _read,
    owns_subfolder=_FOLDER.fullmatch,
    claim_subfolders=_claim,
    read_optimizer=_read_optimizer,
)
