"""Adapters of which only one rank's rows were trained, or saved."""

from fsdpconv.codes import Code
from fsdpconv.problems import Problem
from fsdpconv.regexes import regex
from fsdpconv.tensors.lazy import LazyTensor, Tensors

_UP = regex(r".*\.lora_B(\.[^.]+)?\.weight")


def one_ranks_adapters(tensors: Tensors) -> Problem | None:
    """lora_B starts as zero, and training changes every row, so the rows that are not zero must be no rank's share."""
    trained: list[str] = []
    common: set[tuple[int, int]] = set()
    for name, tensor in tensors.items():
        if _UP.fullmatch(name) and tensor.numel and tensor.shape and (rows := _trained_rows(tensor)):
            shares = _shares_like(rows, tensor.shape[0])
            common = common & shares if trained else shares
            if not common:  # In a sound adapter the first shows that, so no other is read.
                return None
            trained.append(name)
    if not trained:
        return None
    world, rank = min(common)
    return Problem(
        Code.ZERO_SHARD,
        f"Every lora_B is trained in the rows of rank {rank} of {world}, and zero in all others.",
        "The other ranks' values are lost: use a checkpoint that every rank saved, from a run in which every rank's "
        "were updated.",
        (trained[0],),
    )


def _trained_rows(tensor: LazyTensor) -> range:
    """From the first that is not zero to the last."""
    import numpy as np

    from fsdpconv.tensors import numeric

    rows = np.flatnonzero(numeric.values(tensor).reshape(tensor.shape[0], -1).any(axis=1))
    return range(int(rows[0]), int(rows[-1]) + 1) if len(rows) else range(0)


def _shares_like(rows: range, total: int) -> set[tuple[int, int]]:
    """Each (world size, rank) whose shard is just these rows."""
    found = set()
    for world in range(2, total + 1):
        size = -(-total // world)
        if rows.start % size == 0 and rows.stop == min(rows.start + size, total):
            found.add((world, rows.start // size))
    return found
