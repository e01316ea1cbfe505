"""A tensor that several ranks stored."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from enum import Enum, auto

from fsdpconv.errors import Error
from fsdpconv.tensors.assembled import Piece
from fsdpconv.tensors.lazy import LazyTensor, Shape, Stretch, Unreadable, same_bytes
from fsdpconv.tensors.stored import Leaf


class CopyKind(Enum):
    """What the metadata says about the copies."""

    REPLICAS = auto()
    """They are replicas of one shard, so a difference is damage."""
    BESIDE_SHARDS = auto()
    """They are plain tensors beside sharded ones, which may drift apart in training."""
    UNKNOWN = auto()
    """They are plain tensors in numbered files: only equal values make them one checkpoint."""


class Copies(LazyTensor):
    """Reads as the lowest rank's copy."""

    __slots__ = ("copies", "kind")

    def __init__(self, copies: Sequence[tuple[int, LazyTensor]], kind: CopyKind) -> None:
        super().__init__(copies[0][1].dtype, copies[0][1].shape)
        self.copies, self.kind = copies, kind

    def inputs(self) -> Sequence[LazyTensor]:
        return (self.copies[0][1],)

    def touched(self, start: int, count: int) -> Iterable[Stretch]:
        return [(self.copies[0][1], start, count)]

    def fill(self, start: int, out: memoryview) -> None:
        self.copies[0][1].fill(start, out)

    def dissenters(self, *, read: bool = True) -> list[int]:
        """The ranks whose copy differs from the first. Without `read`, those that metadata shows to."""
        first, ranks = self.copies[0][1], []
        for rank, other in self.copies[1:]:
            same = _same_by_metadata(first, other)
            if same is None:
                same = not read or same_bytes(first, other)
            if not same:
                ranks.append(rank)
        return ranks


class RankSlices(Unreadable):
    """What each rank has of a tensor, where nothing in the files says whether those are slices or replicas."""

    __slots__ = ("slices",)

    def __init__(self, slices: Sequence[LazyTensor], error: Error) -> None:
        super().__init__(slices[0].dtype, slices[0].shape, error)
        self.slices = slices


def _same_by_metadata(first: LazyTensor, second: LazyTensor) -> bool | None:
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    if not first.numel:
        return True
    if not (isinstance(first, Leaf) and isinstance(second, Leaf)):
        return None
    one, other = first.stored(), second.stored()
    crcs = (one.blob.stored_crc(), other.blob.stored_crc()) if one.view == other.view else (None,)
    if None in crcs:
        return None
    if len(set(crcs)) == 1:
        return True
    # A CRC also covers padding and neighbours, which may differ where the tensor does not.
    return False if one.contiguous and one.nbytes == one.blob.size else None


def mark_as_beside_shards(tensors: Iterable[LazyTensor]) -> None:
    """For plain tensors whose files turn out to hold slices of flat parameters."""
    for tensor in tensors:
        if isinstance(tensor, Copies):
            tensor.kind = CopyKind.BESIDE_SHARDS


def copies_of(tensor: LazyTensor) -> Sequence[tuple[int, LazyTensor]]:
    return tensor.copies if isinstance(tensor, Copies) else [(0, tensor)]


def one_or_copies(copies: Sequence[tuple[int, LazyTensor]], kind: CopyKind) -> LazyTensor:
    return copies[0][1] if len(copies) == 1 else Copies(copies, kind)


def merge_replicas(pieces: Iterable[Piece], plain_shape: Shape | None = None) -> list[Piece]:
    """One piece for each box, however many ranks stored it.

    Where plain tensors are stored as shards are, `plain_shape` is the size of a box that is such a tensor.
    """
    firsts: dict[tuple[Shape, Shape], Piece] = {}
    repeats: dict[tuple[Shape, Shape], list[Piece]] = defaultdict(list)
    for piece in pieces:
        box = piece.offsets, piece.tensor.shape
        if firsts.setdefault(box, piece) is not piece:
            repeats[box].append(piece)
    for box, others in repeats.items():
        copies = [(piece.rank or 0, piece.tensor) for piece in (firsts[box], *others)]
        kind = CopyKind.BESIDE_SHARDS if box[1] == plain_shape else CopyKind.REPLICAS
        firsts[box] = firsts[box]._replace(tensor=Copies(copies, kind))
    return list(firsts.values())
