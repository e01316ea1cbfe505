"""nanotron's folder for each parameter, with a safetensors file for each slice, whose header says where it goes."""

import re
from collections import defaultdict
from collections.abc import Iterator

from fsdpconv.codes import Code
from fsdpconv.containers.safetensors_file import open_safetensors
from fsdpconv.errors import DamagedError, UnsupportedError, parsing
from fsdpconv.notes import Notes
from fsdpconv.parallel import open_each
from fsdpconv.readers.checkpoint import Checkpoint
from fsdpconv.readers.format import Candidate, Format
from fsdpconv.regexes import regex
from fsdpconv.storage.base import Place
from fsdpconv.tensors import views
from fsdpconv.tensors.assembled import Piece, assemble
from fsdpconv.tensors.copies import merge_replicas
from fsdpconv.tensors.lazy import LazyTensor, Shape
from fsdpconv.text import rank_list

_METADATA, _WEIGHTS = "checkpoint_metadata.json", "model"
_FILE = regex(
    r"model_(?P<leaf>\w+?)(_pp-rank-[0-9]+-of-[0-9]+_tp-rank-(?P<rank>[0-9]{1,6})-of-(?P<ranks>[0-9]{1,6})"
    r"(_exp-rank-[0-9]+-of-(?P<groups>[0-9]+))?)?\.safetensors"
)
_DEEPEST = 12

Slice = tuple[re.Match[str], Place]


def _claim(folder: Place, names: list[str]) -> list[Candidate]:
    if _METADATA not in names or not (folder / _WEIGHTS / "model").is_dir():
        return []
    return [Candidate(NANOTRON, _METADATA, [folder], [folder / _METADATA], True, whole_folder=True)]


def _read(candidate: Candidate, notes: Notes) -> Checkpoint:
    parameters: dict[str, list[Slice]] = defaultdict(list)
    for folder in candidate.folders:
        for module, match, place in _files_under(folder / _WEIGHTS, ()):
            parameters[".".join((*module, match["leaf"]))].append((match, place))
    tensors = open_each(lambda item: _joined(*item), parameters.items(), remote=candidate.folders[0].remote)
    slices = [each for found in parameters.values() for each in found]
    return Checkpoint(
        "nanotron",
        {(name,): tensor for name, tensor in zip(parameters, tensors, strict=True)},
        files=len(slices),
        ranks=max((int(match["ranks"] or 1) for match, _ in slices), default=None),
        ordered=False,
    )


def _files_under(folder: Place, module: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], re.Match[str], Place]]:
    subfolders, names = folder.listing()
    yield from ((module, match, folder / match[0]) for match in map(_FILE.fullmatch, sorted(names)) if match)
    for name in sorted(subfolders) if len(module) < _DEEPEST else ():
        if not name.startswith("."):
            yield from _files_under(folder / name, (*module, name))


def _joined(name: str, slices: list[Slice]) -> LazyTensor:
    match, folder = slices[0][0], slices[0][1].parent
    if any(int(each["groups"] or 1) > 1 for each, _ in slices):
        raise UnsupportedError(f"{folder} was saved with expert parallelism, and nanotron's mixtures are not read.")
    if len({each["ranks"] for each, _ in slices}) > 1:
        raise DamagedError(
            f"{folder} has the files of runs with another parallelism. Keep those of one.", Code.MIXED_RANKS
        )
    if absent := set(range(int(match["ranks"] or 1))) - {int(each["rank"] or 0) for each, _ in slices}:
        raise DamagedError(
            f"{folder} is incomplete: the file of tensor-parallel {rank_list(absent)} is missing. If each node saved "
            "to its own disk, pass every node's folder as SRC. Otherwise that slice is lost.",
            Code.INCOMPLETE,
        )
    pieces = []
    for each, place in slices:
        file = open_safetensors(place.open())
        with parsing(place):
            tensor, header = file.tensors["data"], file.metadata
            shape = tuple(map(int, re.findall("[0-9]+", header["unsharded_shape"]))) if each["rank"] else tensor.shape
            for pair in header["local_global_slices_pairs"].split(";") if each["rank"] else ():
                own, whole = pair.split("#")
                part = tensor
                for axis, (start, stop) in enumerate(_box(own, tensor.shape)):
                    part = views.narrow(part, axis, start, stop - start)
                pieces.append(Piece(tuple(start for start, _ in _box(whole, shape)), part, int(each["rank"])))
            pieces += [] if each["rank"] else [Piece((0,) * len(shape), tensor)]
    return assemble(name, tensor.dtype, shape, merge_replicas(pieces), "The files are from different runs.")


def _box(text: str, shape: Shape) -> list[tuple[int, int]]:
    """`0,8,None|None,None,None` has a Python slice for each axis."""
    spans = (
        slice(*(None if word == "None" else int(word) for word in axis.split(",")[:2])) for axis in text.split("|")
    )
    return [span.indices(size)[:2] for span, size in zip(spans, shape, strict=True)]


NANOTRON = Format(
    "nanotron", _claim, _read, owns_subfolder=lambda name: name in (_WEIGHTS, "optimizer", "lr_scheduler", "random")
)
