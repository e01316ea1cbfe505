"""The flat parameters in a state dict. Each marks one FSDP unit."""

from dataclasses import dataclass

from fsdpconv.errors import UnsupportedError
from fsdpconv.readers.checkpoint import Checkpoint
from fsdpconv.readers.slices import join_slices
from fsdpconv.regexes import regex
from fsdpconv.tensors.assembled import Assembled
from fsdpconv.tensors.lazy import LazyTensor, Tensors, Unreadable

_FLAT = regex(r"(?:(.*)\.)?_?flat_param(?:_([0-9]+))?")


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


def find_units(tensors: Tensors, checkpoint: Checkpoint) -> dict[str, Unit]:
    """By key, among tensors whose wrapper names are stripped."""
    units = {}
    for name, tensor in tensors.items():
        if match := "flat_param" in name and _FLAT.fullmatch(name):
            if isinstance(tensor, Unreadable) and match[2]:
                raise tensor.error  # fairscale's, which its reader could not cut.
            if int(match[2] or 0):
                raise UnsupportedError(f"{name} is one of several flat parameters in its unit, and has no metadata.")
            if isinstance(tensor, Assembled | Unreadable):
                shards = len(tensor.pieces) if isinstance(tensor, Assembled) else checkpoint.ranks or 1
                units[name] = Unit(match[1] or "", tensor, shards, False)
            else:
                units[name] = Unit(match[1] or "", join_slices(name, tensor, checkpoint), checkpoint.files, True)
    return units
