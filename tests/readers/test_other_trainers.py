"""The rank files of other trainers, made with torch as those trainers make them."""

from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch import nn
from torch.distributed.checkpoint._experimental import CheckpointWriter, CheckpointWriterConfig, RankInfo
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import fsdpconv
from tests.support.common import assert_same, on_gloo, randomize, raw, read_folder


def network():
    return randomize(nn.Sequential(nn.Linear(6, 10), nn.LayerNorm(10), nn.Linear(10, 2)))


def save(state, path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    torch.save(state, path)


def assert_converts(source, state):
    fsdpconv.convert(source, "out")
    assert_same(read_folder("out"), state)


def test_fairseq2_in_two_pipeline_stages():
    state = network().state_dict()
    for stage, modules in enumerate(("01", "2")):
        for rank in range(3):
            rows = {n: t.chunk(3)[rank].clone() for n, t in state.items() if n[0] in modules and rank < len(t.chunk(3))}
            save(rows, f"step/model/pp_0{stage}/tp_00/sdp_0{rank}.pt")
            save({"state": {0: {"exp_avg": torch.rand(2, 2)}}}, f"step/optimizer/pp_0{stage}/tp_00/sdp_0{rank}.pt")
    assert_converts("step", state)
    Path("step/model/pp_01/tp_00/sdp_01.pt").rename("aside.pt")
    with pytest.raises(fsdpconv.DamagedError, match=r"pp_01/tp_00/sdp_01\.pt is missing"):
        fsdpconv.convert("step/model/pp_00", "second")
    save({}, "step/model/pp_00/tp_01/sdp_00.pt")
    with pytest.raises(fsdpconv.UnsupportedError, match="tensor parallelism"):
        fsdpconv.convert("step", "second")


def test_olmos_local_flat_shards():
    def work(rank):
        wrapping = {"auto_wrap_policy": ModuleWrapPolicy({nn.Linear}), "device_id": torch.device("cpu")}
        units = FullyShardedDataParallel(network(), use_orig_params=True, **wrapping).named_modules()
        modules = []
        for name, unit in (each for each in units if isinstance(each[1], FullyShardedDataParallel)):
            flat = unit._handle.flat_param
            fields = {f"flat_param.{key}": getattr(flat, key) for key in ("_fqns", "_shapes", "_shard_param_infos")}
            modules.append({"handles": [{"flat_param.data": flat.detach()} | fields], "name": name})
        save({"modules": modules}, f"step/model/rank{rank}.pt")

    on_gloo(3, work)
    assert_converts("step", network().state_dict())
    Path("step/model/rank2.pt").unlink()
    with pytest.raises(fsdpconv.DamagedError, match="shards are missing"):
        fsdpconv.convert("step", "second")


def test_torchs_experimental_writer_numbers_ranks_as_others_number_steps():
    def work(rank):
        state = fully_shard(network(), mesh=init_device_mesh("cpu", (2,))).state_dict()
        CheckpointWriter(CheckpointWriterConfig(), RankInfo(rank, 2)).write("ckpt", {"model": state})

    on_gloo(2, work)
    assert_converts("ckpt", network().state_dict())
    for step in range(2):
        save(network().state_dict(), f"steps/checkpoint_{step}.pt")
    with pytest.raises(fsdpconv.AmbiguousError, match="Found 2 checkpoints"):
        fsdpconv.convert("steps", "second")


@pytest.mark.parametrize("order", [("ep_fsdp", "ep"), ("ep", "ep_fsdp")])
def test_experts_that_know_only_the_mesh_within_their_group(order):
    experts = torch.arange(72.0).reshape(4, 6, 3)

    def work(rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=order)
        own = experts.chunk(2)[mesh["ep"].get_local_rank()].chunk(2, 1)[mesh["ep_fsdp"].get_local_rank()]
        state = {"mlp.experts.down_proj": DTensor.from_local(own.clone(), mesh["ep_fsdp"], [Shard(1)])}
        save(state, f"ckpt/model_world_size_4_rank_{rank}.pt")

    on_gloo(4, work)
    assert_converts("ckpt", {"mlp.experts.down_proj": experts})


def test_fsdp_over_a_packed_tensor_parallel_weight_is_refused():
    def work(rank):
        mesh, layer = init_device_mesh("cpu", (2, 2), mesh_dim_names=("fsdp", "tp")), nn.Linear(4, 8, bias=False)
        layer.weight = nn.Parameter(
            distribute_tensor(layer.weight.data, mesh["tp"], [_StridedShard(0, split_factor=2)])
        )
        save(fully_shard(layer, mesh=mesh["fsdp"]).state_dict(), f"ckpt/rank_{rank}.pt")

    on_gloo(4, work)
    with pytest.raises(fsdpconv.UnsupportedError, match="two strided placements"):
        fsdpconv.convert("ckpt", "out")


def test_a_rank_that_had_nothing_to_write():
    state = {"a.weight": torch.rand(2, 3), "b.weight": torch.rand(4, 3)}

    def work(rank):
        own = {} if rank == 1 else dict([list(state.items())[rank // 2]])
        dcp.save(own, storage_writer=dcp.HuggingFaceStorageWriter("ckpt", save_distributed=True))

    on_gloo(3, work)
    assert_converts("ckpt", state)


def test_pickle_protocol_1():
    torch.save(network().state_dict(), "w.pt", pickle_protocol=1, _use_new_zipfile_serialization=False)
    assert_converts("w.pt", network().state_dict())


class OnAnotherDevice:
    """Pickles as a tensor of XLA does."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __reduce__(self):
        return torch._utils._rebuild_device_tensor_from_cpu_tensor, (self.tensor, self.tensor.dtype, "xla:0", False)


def test_tensors_of_a_device_without_storages():
    state = network().bfloat16().state_dict()
    torch.save({name: OnAnotherDevice(tensor) for name, tensor in state.items()}, "w.pt")
    assert_converts("w.pt", state)


def test_packed_float4_is_copied():
    weight = torch.arange(12, dtype=torch.uint8).reshape(3, 4).view(torch.float4_e2m1fn_x2)
    torch.save({"a.weight": weight}, "w.pt")
    fsdpconv.convert("w.pt", "first", dtype="bf16")
    fsdpconv.convert("first", "out")
    fsdpconv.to_torch("out", "out.pt")
    for found in (load_file("out/model.safetensors")["a.weight"], torch.load("out.pt")["a.weight"]):
        assert (found.dtype, found.shape) == (weight.dtype, weight.shape)
        assert raw(found.view(torch.uint8)) == bytes(range(12))
    assert fsdpconv.check("out").ok and fsdpconv.diff("w.pt", "out").equal


@pytest.mark.parametrize("differs", [False, True])
def test_one_numbered_file_is_not_taken_alone_without_a_word(differs):
    for number in range(2):
        save({"a.weight": torch.full((2, 2), float(number * differs))}, f"ckpt/part_{number}.pt")
    warnings = fsdpconv.convert("ckpt/part_0.pt", "out").warnings
    assert any("part_1.pt holds other values" in warning for warning in warnings) == differs
