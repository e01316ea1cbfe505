"""What one file of a series holds."""

from dataclasses import dataclass, field
from typing import NamedTuple

from fsdpconv.errors import Error
from fsdpconv.readers.checkpoint import KeyPath, Value
from fsdpconv.storage.base import Place
from fsdpconv.tensors.dtypes import DType
from fsdpconv.tensors.lazy import LazyTensor, Shape


class Membership(NamedTuple):
    """What a tensor tells of the job that saved it."""

    rank: int
    world: int
    holders: frozenset[int] | None
    """The ranks that hold this tensor, where the file says."""


@dataclass
class LocalShards:
    dtype: DType
    shape: Shape
    membership: Membership | None
    scheme: str
    """How the tensor is spread, in words. Equal on all ranks of one run."""
    boxes: list[tuple[Shape, LazyTensor]] = field(default_factory=list)
    reduction: str | None = None
    term: Shape = ()
    terms: int = 1
    """For Partial placements: how the ranks' terms combine, which one this is, and how many there are."""
    order_in_doubt: bool = False
    is_one_expert_group: bool = False
    """Whether the ranks outside its mesh hold other experts under the same name."""
    error: Error | None = None


@dataclass
class RankFile:
    place: Place
    tensors: dict[KeyPath, LazyTensor | LocalShards]
    values: dict[KeyPath, Value] = field(default_factory=dict)
    module_order: dict[KeyPath, list[str]] = field(default_factory=dict)
    rank: int = 0

    def memberships(self) -> set[Membership]:
        return {t.membership for t in self.tensors.values() if isinstance(t, LocalShards) and t.membership}

    @property
    def sharded(self) -> bool:
        return any(isinstance(tensor, LocalShards) for tensor in self.tensors.values())
