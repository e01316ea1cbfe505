import itertools
import os
import random
from pathlib import Path

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor._utils import _compute_local_shape_and_global_offset
from torch.distributed.tensor.placement_types import _StridedShard

import fsdpconv
from fsdpconv.readers.pickles import placements
from tests.support.common import assert_matches_case, assert_same, on_gloo, read_folder


def random_placement(rng, dimensions):
    dim = rng.randrange(dimensions)
    return rng.choice([Replicate(), Shard(dim), Shard(dim), _StridedShard(dim, split_factor=rng.randint(2, 3))])


@pytest.mark.parametrize("seed", range(60))
def test_placement_arithmetic_equals_torchs(seed):
    rng = random.Random(seed)
    shape = tuple(rng.randint(1, 14) for _ in range(rng.randint(1, 3)))
    mesh = [rng.randint(1, 4) for _ in range(rng.randint(1, 3))]
    spec = [random_placement(rng, len(shape)) for _ in mesh]
    whole = torch.arange(torch.Size(shape).numel()).view(shape)
    for coordinate in itertools.product(*map(range, mesh)):
        local, cuts = whole, []
        for placement, ranks, at in zip(spec, mesh, coordinate, strict=True):
            if not placement.is_replicate():
                local = placement._split_tensor(local, ranks, with_padding=False)[0][at]
                cuts.append(placements.Cut(placement.dim, getattr(placement, "split_factor", 1), ranks, at))
        dims = placements.local_runs(shape, cuts)
        assert (
            placements.local_shape(dims)
            == _compute_local_shape_and_global_offset(shape, mesh, coordinate, spec, True)[0]
        )
        rebuilt = torch.full(placements.local_shape(dims), -1)
        for corner, at, sizes in placements.boxes(dims):
            target, source = (
                tuple(slice(s, s + n) for s, n in zip(starts, sizes, strict=True)) for starts in (at, corner)
            )
            rebuilt[target] = whole[source]
        assert torch.equal(rebuilt.flatten(), local.flatten())


def test_random_dtensors_on_a_3d_mesh_and_its_submeshes():
    rng = random.Random(0)
    wanted = {f"t{n}.weight": torch.rand([rng.randint(1, 9) for _ in range(rng.randint(2, 3))]) for n in range(60)}

    def work(rank):
        grid, state = init_device_mesh("cpu", (2, 2, 2), mesh_dim_names=("a", "b", "c")), {}
        for name, tensor in wanted.items():
            mesh = grid[rng.choice([("a", "b", "c"), ("a", "b", "c"), ("a", "c"), ("b",)])]
            spec = [rng.choice([Replicate(), Shard(0), Shard(1), Shard(-1)]) for _ in range(mesh.ndim)]
            if mesh.ndim > 1 and rng.random() < 0.3:
                spec[:2] = _StridedShard(0, split_factor=2), Shard(0)
            state[name] = distribute_tensor(tensor, mesh, spec, src_data_rank=None)
        terms = torch.full((2, 3), 2.0**rank)
        state["sum"] = DTensor.from_local(terms, grid, [Partial(), Shard(0), Partial()], run_check=False)
        torch.save(state, f"ckpt/model_{7 - rank}.pt")  # The files' own ranks count, not their names.
        total = state["sum"].full_tensor()
        if rank == 0:
            torch.save(total, "sum.pt")

    os.mkdir("ckpt")
    on_gloo(8, work)
    assert_same(fsdpconv.load_state_dict("ckpt"), wanted | {"sum": torch.load("sum.pt")})


def test_a_lost_pipeline_stage_is_noticed():
    weights = {f"layers.{stage}.weight": torch.rand(4, 3) for stage in range(2)}

    def work(rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))["dp"]
        name = f"layers.{rank // 2}.weight"
        torch.save({name: distribute_tensor(weights[name], mesh, [Shard(0)])}, f"rank{rank}.pt")

    on_gloo(4, work)
    assert_same(fsdpconv.load_state_dict("."), weights)
    os.remove("rank2.pt")
    os.remove("rank3.pt")
    with pytest.raises(fsdpconv.DamagedError, match="ranks 2-3"):
        fsdpconv.load_state_dict(".")


def test_one_replica_group_is_enough(copy_case):
    copy_case("ranks-verl-hsdp")
    for rank in (2, 3):
        os.remove(f"ckpt/model_world_size_4_rank_{rank}.pt")
    assert "ranks 2-3" in fsdpconv.convert("ckpt", "out").warnings[0]
    assert_matches_case("out", "ranks-verl-hsdp")


def test_files_that_state_different_steps_are_refused():
    def work(rank):
        weight = distribute_tensor(torch.ones(4, 4), init_device_mesh("cpu", (2,)), [Shard(0)])
        torch.save({"model": {"fc.weight": weight}, "step": 100 + rank}, f"rank{rank}.pt")

    on_gloo(2, work)
    with pytest.raises(fsdpconv.DamagedError, match=r"different steps.*101 in rank1\.pt"):
        fsdpconv.load_state_dict(".")


def test_drifted_buffers_take_rank_0s_with_a_warning(copy_case, cli):
    copy_case("flat-111-buffers-differ")
    assert "running_mean" in cli("to-safetensors", "ckpt", "out", "--layout", "model/model.py:build").err


def test_numbered_plain_files_with_different_names_are_one_checkpoint_unless_one_is_lost():
    stages = [{f"layers.{number}.weight": torch.rand(2, 2)} for number in range(3)]
    Path("ckpt").mkdir()
    for number, stage in enumerate(stages):
        torch.save(stage, f"ckpt/stage_{number}.pt")
    fsdpconv.convert("ckpt", "out")
    assert_same(read_folder("out"), stages[0] | stages[1] | stages[2])
    os.remove("ckpt/stage_1.pt")
    with pytest.raises(fsdpconv.DamagedError, match="missing"):
        fsdpconv.load_state_dict("ckpt")


def test_bin_shards_need_no_index_but_need_every_shard(copy_case):
    copy_case("bin-sharded-llama-bf16")
    os.remove("ckpt/pytorch_model.bin.index.json")
    fsdpconv.convert("ckpt", "out")
    assert_matches_case("out", "bin-sharded-llama-bf16")
    os.remove("ckpt/pytorch_model-00005-of-00005.bin")
    with pytest.raises(fsdpconv.DamagedError, match="00005-of-00005"):
        fsdpconv.load_state_dict("ckpt")


@pytest.mark.parametrize(
    ("case", "lost"), [("hfshard-uneven", "shard-00003-*"), ("hfshard-fsdp-tp-two-files", "shard-00004-model-00002-*")]
)
def test_a_lost_last_rank_of_safetensors_is_no_resize(case, lost, copy_case):
    copy_case(case)
    next(Path("ckpt").glob(lost)).unlink()
    with pytest.raises(fsdpconv.DamagedError, match="missing"):
        fsdpconv.convert("ckpt", "out", model="model")
