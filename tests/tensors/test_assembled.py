import random

import pytest
import torch

from fsdpconv.storage.open_files import OpenFiles
from fsdpconv.tensors.assembled import Piece, assemble
from fsdpconv.tensors.boxes import tiling_fault
from fsdpconv.tensors.dtypes import F32
from fsdpconv.tensors.stored import Blob, Stored
from tests.support.common import raw


def random_tiling(rng, offsets, sizes):
    axis = rng.randrange(len(sizes))
    if sizes[axis] < 2 or rng.random() < 0.2:
        return [(offsets, sizes)]
    cut = rng.randrange(1, sizes[axis])

    def changed(numbers, value):
        return (*numbers[:axis], value, *numbers[axis + 1 :])

    rest = random_tiling(rng, changed(offsets, offsets[axis] + cut), changed(sizes, sizes[axis] - cut))
    return random_tiling(rng, offsets, changed(sizes, cut)) + rest


def window(box):
    return tuple(slice(start, start + size) for start, size in zip(*box, strict=True))


@pytest.mark.parametrize("seed", range(40))
def test_any_range_of_any_tiling_reads_as_in_torch(seed, tmp_path):
    rng = random.Random(seed)
    shape = tuple(rng.randint(1, 7) for _ in range(rng.randint(1, 4)))
    whole = torch.rand(shape, generator=torch.Generator().manual_seed(seed))
    (tmp_path / "data").write_bytes(raw(whole))
    with OpenFiles() as open_files:
        stored = Stored(F32, shape, Blob(open_files.place("data").open(), 0, whole.nbytes))
        pieces = [Piece(box[0], stored.narrow(*box)) for box in random_tiling(rng, (0,) * len(shape), shape)]
        rng.shuffle(pieces)
        tensor = assemble("w", F32, shape, pieces, "")
        for _ in range(20):
            start, stop = sorted(rng.randint(0, whole.numel()) for _ in range(2))
            assert tensor.read(start, stop - start) == raw(whole)[4 * start : 4 * stop]


def test_the_coverage_proof_agrees_with_counting():
    rng, outcomes = random.Random(0), set()
    for _ in range(500):
        shape = tuple(rng.randint(2, 4) for _ in range(rng.randint(1, 3)))
        boxes = random_tiling(rng, (0,) * len(shape), shape)
        _, sizes = boxes.pop()  # Moving a box keeps the total right, which a mere count would accept.
        boxes.append((tuple(rng.randint(0, end - size) for end, size in zip(shape, sizes, strict=True)), sizes))
        counts = torch.zeros(shape)
        for box in boxes:
            counts[window(box)] += 1
        outcomes.add(exact := bool((counts == 1).all()))
        assert (tiling_fault(shape, boxes, "w") is None) == exact
    assert outcomes == {True, False}
