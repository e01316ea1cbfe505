"""What a rule does to its tensors. Every operation has an inverse, and makes lazy views that read nothing yet."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import NamedTuple, Protocol

from fsdpconv import limits
from fsdpconv.tensors import views
from fsdpconv.tensors.assembled import concatenate
from fsdpconv.tensors.computed import Shifted, Zeros
from fsdpconv.tensors.lazy import LazyTensor, MetaTensor, Shape


class Position(NamedTuple):
    slot: int
    """Which of the rule's names the tensor has."""
    numbers: tuple[int, ...] = ()
    """Its place in a series, such as its expert's number."""


Operands = dict[Position, LazyTensor]


class ShapeMismatch(Exception):
    """An operation cannot be done on tensors of these shapes."""


class Incomplete(Exception):
    """Some of the tensors that an operation joins are not there."""


class Op(Protocol):
    def apply(self, operands: Operands) -> Operands: ...

    def inverse(self) -> Op: ...


def undone(ops: tuple[Op, ...]) -> tuple[Op, ...]:
    return tuple(op.inverse() for op in reversed(ops))


def _require(condition: object) -> None:
    if not condition:
        raise ShapeMismatch


def _axis(tensor: LazyTensor, axis: int) -> int:
    _require(-len(tensor.shape) <= axis < len(tensor.shape))
    return axis % len(tensor.shape)


def _unfolded(tensor: LazyTensor, axis: int, sizes: Shape) -> LazyTensor:
    """One axis as several, of which one may be given as -1."""
    known = math.prod(size for size in sizes if size != -1)
    _require(known > 0)
    sizes = tuple(tensor.shape[axis] // known if size == -1 else size for size in sizes)
    _require(math.prod(sizes) == tensor.shape[axis])
    return views.reshape(tensor, (*tensor.shape[:axis], *sizes, *tensor.shape[axis + 1 :]))


def _joined(tensors: list[LazyTensor], axis: int) -> LazyTensor:
    others = {(tensor.dtype, tensor.shape[:axis], tensor.shape[axis + 1 :], len(tensor.shape)) for tensor in tensors}
    _require(len(others) == 1)
    return concatenate("A joined tensor", [(None, tensor) for tensor in tensors], axis)


def _series(operands: Operands) -> dict[Position, list[LazyTensor]]:
    """The tensors that differ only in their last number, in its order."""
    series: dict[Position, dict[int, LazyTensor]] = defaultdict(dict)
    for (slot, numbers), tensor in operands.items():
        series[Position(slot, numbers[:-1])][numbers[-1]] = tensor
    if any(max(members) != len(members) - 1 for members in series.values()):
        raise Incomplete
    return {position: [members[number] for number in range(len(members))] for position, members in series.items()}


class Split(NamedTuple):
    """One tensor into several, whose sizes along `axis` are in the ratio of `shares`.

    With `groups`, the axis is that many blocks, and each block holds a share of every result.
    """

    axis: int
    shares: tuple[int, ...] = (1, 1)
    groups: int = 1

    def apply(self, operands: Operands) -> Operands:
        results = {}
        for (slot, numbers), tensor in operands.items():
            for index, share in enumerate(self._shares_of(tensor)):
                results[Position(slot * len(self.shares) + index, numbers)] = share
        return results

    def _shares_of(self, tensor: LazyTensor) -> list[LazyTensor]:
        axis = _axis(tensor, self.axis)
        unit, remainder = divmod(tensor.shape[axis], self.groups * sum(self.shares))
        if unit and remainder == 1 and (self.shares, self.groups) == ((1, 1), 1):  # As torch.chunk halves it.
            return [views.narrow(tensor, axis, 0, unit + 1), views.narrow(tensor, axis, unit + 1, unit)]
        _require(unit and not remainder)
        block, first, results = unit * sum(self.shares), 0, []
        for share in self.shares:
            runs = [views.narrow(tensor, axis, group * block + first, unit * share) for group in range(self.groups)]
            results.append(runs[0] if self.groups == 1 else _joined(runs, axis))
            first += unit * share
        return results

    def inverse(self) -> Op:
        return Join(*self)


class Join(NamedTuple):
    """The inverse of Split."""

    axis: int
    shares: tuple[int, ...] = (1, 1)
    groups: int = 1

    def apply(self, operands: Operands) -> Operands:
        count, results = len(self.shares), {}
        for slot, numbers in dict.fromkeys((slot // count, numbers) for slot, numbers in operands):
            positions = [Position(slot * count + index, numbers) for index in range(count)]
            if not all(position in operands for position in positions):
                raise Incomplete
            results[Position(slot, numbers)] = self._join([operands[position] for position in positions])
        return results

    def _join(self, tensors: list[LazyTensor]) -> LazyTensor:
        axis = _axis(tensors[0], self.axis)
        _require(all(len(tensor.shape) > axis and tensor.shape[axis] % self.groups == 0 for tensor in tensors))
        runs = []
        for group in range(self.groups):
            for tensor in tensors:
                length = tensor.shape[axis] // self.groups
                runs.append(views.narrow(tensor, axis, group * length, length))
        return _joined(runs, axis)

    def inverse(self) -> Op:
        return Split(*self)


class Unstack(NamedTuple):
    """One tensor into a numbered series, such as one tensor for each expert."""

    axis: int = 0

    def apply(self, operands: Operands) -> Operands:
        results = {}
        for (slot, numbers), tensor in operands.items():
            _require(tensor.numel)
            limits.enforce(tensor.shape[_axis(tensor, self.axis)], limits.STACKED, "layers or experts", "A stack")
            for number, member in enumerate(views.unstack(tensor, _axis(tensor, self.axis))):
                results[Position(slot, (*numbers, number))] = member
        return results

    def inverse(self) -> Op:
        return Stack(self.axis)


class Stack(NamedTuple):
    """The inverse of Unstack."""

    axis: int = 0

    def apply(self, operands: Operands) -> Operands:
        return {position: self._stack(members) for position, members in _series(operands).items()}

    def _stack(self, members: list[LazyTensor]) -> LazyTensor:
        shape = members[0].shape
        _require(all(tensor.shape == shape for tensor in members))
        axis = self.axis % (len(shape) + 1)
        if all(type(tensor) is MetaTensor and tensor.dtype is members[0].dtype for tensor in members):
            return MetaTensor(members[0].dtype, (*shape[:axis], len(members), *shape[axis:]))
        thin = (*shape[:axis], 1, *shape[axis:])
        return _joined([views.reshape(tensor, thin) for tensor in members], axis)

    def inverse(self) -> Op:
        return Unstack(self.axis)


class Transpose(NamedTuple):
    first: int = 0
    second: int = 1

    def apply(self, operands: Operands) -> Operands:
        return {
            position: views.transpose(tensor, _axis(tensor, self.first), _axis(tensor, self.second))
            for position, tensor in operands.items()
        }

    def inverse(self) -> Op:
        return self


class Permute(NamedTuple):
    """Within each of `groups` blocks of an axis, the even indices and then the odd ones; or that undone.

    This is the difference between the two conventions for rotary embeddings, with one group for each head.
    """

    groups: int
    axis: int = 0
    undo: bool = False
    slots: tuple[int, ...] | None = None
    """The rule's tensors that are permuted, if not all."""

    def apply(self, operands: Operands) -> Operands:
        return {
            position: self._permute(tensor) if self.slots is None or position.slot in self.slots else tensor
            for position, tensor in operands.items()
        }

    def _permute(self, tensor: LazyTensor) -> LazyTensor:
        axis = _axis(tensor, self.axis)
        pairs = _unfolded(tensor, axis, (self.groups, 2, -1) if self.undo else (self.groups, -1, 2))
        return views.reshape(views.transpose(pairs, axis + 1, axis + 2), tensor.shape)

    def inverse(self) -> Op:
        return self._replace(undo=not self.undo)


class Regroup(NamedTuple):
    """Within each of `groups` blocks of rows, `outer` runs of `inner` parts become `inner` runs of `outer` parts.

    So q, k and v that go head by head become all of q, then k, then v, with the heads as `outer` and 3 as `inner`.
    """

    outer: int
    inner: int
    groups: int = 1
    slots: tuple[int, ...] | None = None
    """The rule's tensors that are regrouped, if not all."""

    def apply(self, operands: Operands) -> Operands:
        return {
            position: self._regroup(tensor) if self.slots is None or position.slot in self.slots else tensor
            for position, tensor in operands.items()
        }

    def _regroup(self, tensor: LazyTensor) -> LazyTensor:
        parts = _unfolded(tensor, _axis(tensor, 0), (self.groups, self.outer, self.inner, -1))
        return views.reshape(views.transpose(parts, 1, 2), tensor.shape)

    def inverse(self) -> Op:
        return self._replace(outer=self.inner, inner=self.outer)


class Unfold(NamedTuple):
    """One axis as several of the given sizes, of which one may be -1."""

    axis: int
    sizes: Shape

    def apply(self, operands: Operands) -> Operands:
        return {at: _unfolded(tensor, _axis(tensor, self.axis), self.sizes) for at, tensor in operands.items()}

    def inverse(self) -> Op:
        return Fold(*self)


class Fold(NamedTuple):
    """The inverse of Unfold."""

    axis: int
    sizes: Shape

    def apply(self, operands: Operands) -> Operands:
        return {position: self._fold(tensor) for position, tensor in operands.items()}

    def _fold(self, tensor: LazyTensor) -> LazyTensor:
        first, stop = self.axis, self.axis + len(self.sizes)
        _require(_fits(tensor.shape[first:stop], self.sizes))
        return views.reshape(tensor, (*tensor.shape[:first], math.prod(tensor.shape[first:stop]), *tensor.shape[stop:]))

    def inverse(self) -> Op:
        return Unfold(*self)


class Chunk(NamedTuple):
    """One tensor into a numbered series, as torch.chunk cuts it."""

    axis: int
    chunks: int

    def apply(self, operands: Operands) -> Operands:
        results = {}
        for (slot, numbers), tensor in operands.items():
            axis = _axis(tensor, self.axis)
            _require(tensor.numel and self.chunks > 0)
            size, step = tensor.shape[axis], -(-tensor.shape[axis] // self.chunks)
            for number, first in enumerate(range(0, size, step)):
                results[Position(slot, (*numbers, number))] = views.narrow(tensor, axis, first, min(step, size - first))
        return results

    def inverse(self) -> Op:
        return Unchunk(*self)


class Unchunk(NamedTuple):
    """The inverse of Chunk."""

    axis: int
    chunks: int

    def apply(self, operands: Operands) -> Operands:
        return {at: _joined(members, _axis(members[0], self.axis)) for at, members in _series(operands).items()}

    def inverse(self) -> Op:
        return Chunk(*self)


class Trim(NamedTuple):
    """Keeps the first `rows` rows of a table that was padded to `padded` or more."""

    rows: int
    padded: int

    def apply(self, operands: Operands) -> Operands:
        _require(all(tensor.shape and tensor.shape[0] >= self.padded for tensor in operands.values()))
        return {position: views.narrow(tensor, 0, 0, self.rows) for position, tensor in operands.items()}

    def inverse(self) -> Op:
        return Pad(*self)


class Pad(NamedTuple):
    """The inverse of Trim, with zeros."""

    rows: int
    padded: int

    def apply(self, operands: Operands) -> Operands:
        _require(self.rows <= self.padded and all(tensor.shape[:1] == (self.rows,) for tensor in operands.values()))
        return {
            position: _joined([tensor, Zeros(tensor.dtype, (self.padded - self.rows, *tensor.shape[1:]))], 0)
            for position, tensor in operands.items()
        }

    def inverse(self) -> Op:
        return Trim(*self)


class Shift(NamedTuple):
    """Adds a number to every value."""

    amount: float

    def apply(self, operands: Operands) -> Operands:
        _require(all(tensor.dtype.castable for tensor in operands.values()))
        return {position: Shifted(tensor, self.amount) for position, tensor in operands.items()}

    def inverse(self) -> Op:
        return Shift(-self.amount)


class ZeroBias(NamedTuple):
    """Gives a weight a second tensor, of zeros for its last axis; or takes that away."""

    undo: bool = False

    def apply(self, operands: Operands) -> Operands:
        weights = {position: tensor for position, tensor in operands.items() if position.slot == 0}
        biases = {Position(1, numbers): Zeros(t.dtype, t.shape[-1:]) for (_, numbers), t in weights.items()}
        return weights if self.undo else weights | biases

    def inverse(self) -> Op:
        return ZeroBias(not self.undo)


class Expect(NamedTuple):
    """Changes nothing, but requires a shape, in which -1 is any size."""

    shape: Shape

    def apply(self, operands: Operands) -> Operands:
        _require(all(_fits(tensor.shape, self.shape) for tensor in operands.values()))
        return operands

    def inverse(self) -> Op:
        return self


def _fits(shape: Shape, wanted: Shape) -> bool:
    return len(shape) == len(wanted) and all(want in (-1, size) for size, want in zip(shape, wanted, strict=True))
