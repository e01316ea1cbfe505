"""Tensors that every rank saved a bare slice of: flat ones, with parameters end to end, and fused layers."""

from collections.abc import Iterable, Sequence
from typing import Any

from fsdpconv.codes import Code
from fsdpconv.containers.torch_tensors import naturals
from fsdpconv.errors import DamagedError
from fsdpconv.readers.checkpoint import Checkpoint
from fsdpconv.readers.wrappers import strip_wrappers
from fsdpconv.tensors.assembled import concatenate
from fsdpconv.tensors.copies import copies_of
from fsdpconv.tensors.lazy import LazyTensor, Tensors
from fsdpconv.tensors.views import Slice, narrow
from fsdpconv.text import rank_list, some

SAVE_PROPERLY = (
    "Next time save a file on every rank, use torch.distributed.checkpoint, or gather a FULL_STATE_DICT before saving."
)


def join_slices(name: str, tensor: LazyTensor, checkpoint: Checkpoint) -> LazyTensor:
    """Every rank's equally long slice, in rank order."""
    slices = copies_of(tensor)
    ranks = [rank for rank, _ in slices]
    if absent := set(range(min(ranks[0], 1), min(ranks[-1], len(ranks) + 4096))) - set(ranks):
        raise DamagedError(
            f"The checkpoint is incomplete: {rank_list(absent)} missing between the files that are there. Copy them "
            "from their node, or pass its folder as another SRC; without them, those slices are lost.",
            Code.INCOMPLETE,
        )
    if len(slices) != checkpoint.files or len({piece.shape for _, piece in slices}) > 1 or len(tensor.shape) != 1:
        raise DamagedError(
            f"{name} is not an equally long slice in each of {some(checkpoint.rank_files.values())}. "
            "The files are from different runs."
        )
    return concatenate(name, slices)


def join_sections(name: str, slices: Sequence[tuple[int, LazyTensor]], shares: Sequence[int]) -> list[LazyTensor]:
    """For a fused layer, of whose sections each rank has its rows in turn. Their sizes are in the ratio of `shares`."""
    sections: list[list[tuple[int, LazyTensor]]] = [[] for _ in shares]
    for rank, tensor in slices:
        first = 0
        for section, share in zip(sections, shares, strict=True):
            count, remainder = divmod(tensor.shape[0] * share, sum(shares))
            if remainder:
                raise DamagedError(
                    f"{name} has {tensor.shape[0]} rows on rank {rank}, which do not divide into its parts."
                )
            section.append((rank, narrow(tensor, 0, first, count)))
            first += count
    return [concatenate(name, section) for section in sections]


def module_path(*steps: str) -> str:
    """A dotted name, in which the root module's empty name is no step."""
    return ".".join(step for step in steps if step)


def cut_in_order(flat: LazyTensor, module: str, names: Iterable[str], shapes: Iterable[Any]) -> Tensors:
    tensors: Tensors = {}
    position = 0
    for name, shape in zip(names, shapes, strict=True):
        tensor = Slice(flat, position, naturals(shape))
        tensors[strip_wrappers(module_path(module, name))] = tensor
        position += tensor.numel
    return tensors
