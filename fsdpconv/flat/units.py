"""The flat parameters in a state dict. Each marks one FSDP unit."""

import re
from dataclasses import dataclass

from fsdpconv.errors import DamagedError, UnsupportedError
from fsdpconv.readers.checkpoint import Checkpoint
from fsdpconv.tensors.assembled import Assembled, concatenate
from fsdpconv.tensors.copies import copies_of
from fsdpconv.tensors.lazy import LazyTensor, Tensors, Unreadable
from fsdpconv.text import rank_list, some

_FLAT = re.compile(r"(?:(.*)\.)?_?flat_param(?:_([0-9]+))?")
SAVE_PROPERLY = (
    "Next time save a file on every rank, use torch.distributed.checkpoint, or gather a FULL_STATE_DICT before saving."
)


@dataclass
class Unit:
    path: str
    flat: LazyTensor
    shards: int
    plain: bool
    """Whether it was joined from plain slices, which are padded with zeros and do not say how many there were."""

    @property
    def title(self) -> str:
        return f"the unit '{self.path}'" if self.path else "the root unit"


def is_flat(name: str) -> bool:
    return "flat_param" in name and _FLAT.fullmatch(name) is not None


def join_slices(name: str, tensor: LazyTensor, checkpoint: Checkpoint) -> LazyTensor:
    """Every rank's equally long slice, in rank order."""
    slices = copies_of(tensor)
    ranks = [rank for rank, _ in slices]
    if absent := set(range(min(ranks[0], 1), min(ranks[-1], len(ranks) + 4096))) - set(ranks):
        raise DamagedError(
            f"The checkpoint is incomplete: {rank_list(absent)} missing between the files that are there. Copy them "
            "from their node, or pass its folder as another SRC; without them, those slices are lost."
        )
    if len(slices) != checkpoint.files or len({piece.shape for _, piece in slices}) > 1 or len(tensor.shape) != 1:
        raise DamagedError(
            f"{name} is not an equally long slice in each of {some(checkpoint.rank_files.values())}. "
            "The files are from different runs."
        )
    return concatenate(name, slices)


def find_units(tensors: Tensors, checkpoint: Checkpoint) -> dict[str, Unit]:
    """By key, among tensors whose wrapper names are stripped."""
    units = {}
    for name, tensor in tensors.items():
        if match := "flat_param" in name and _FLAT.fullmatch(name):
            if int(match[2] or 0):
                raise UnsupportedError(f"{name} is one of several flat parameters in its unit, and has no metadata.")
            if isinstance(tensor, Assembled | Unreadable):
                shards = len(tensor.pieces) if isinstance(tensor, Assembled) else checkpoint.ranks or 1
                units[name] = Unit(match[1] or "", tensor, shards, False)
            else:
                units[name] = Unit(match[1] or "", join_slices(name, tensor, checkpoint), checkpoint.files, True)
    return units
