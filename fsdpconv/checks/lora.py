"""Adapters of which only one rank's rows were trained, or saved."""

import re
from collections.abc import Iterator

import numpy as np

from fsdpconv.checks.finding import Finding
from fsdpconv.tensors import numeric
from fsdpconv.tensors.lazy import LazyTensor, Tensors

_UP = re.compile(r".*\.lora_B(\.[^.]+)?\.weight")


def check_adapters(tensors: Tensors) -> Iterator[Finding]:
    """lora_B starts as zero, and training changes every row, so the rows that are not zero must be no rank's share."""
    ups = {name: tensor for name, tensor in tensors.items() if _UP.fullmatch(name) and tensor.numel and tensor.shape}
    trained = {name: rows for name, tensor in ups.items() if (rows := _trained_rows(tensor))}
    shares = [_shares_like(rows, ups[name].shape[0]) for name, rows in trained.items()]
    if shares and (common := set.intersection(*shares)):
        world, rank = min(common)
        message = (
            f"Every lora_B is trained in the rows of rank {rank} of {world}, and zero in all others. The other ranks' "
            "values are lost: use a checkpoint that every rank saved, from a run in which every rank's were updated."
        )
        yield Finding("damage", "zero-shard", next(iter(trained)), message)


def _trained_rows(tensor: LazyTensor) -> range:
    """From the first that is not zero to the last."""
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
