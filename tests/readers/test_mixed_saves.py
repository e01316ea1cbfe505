"""Files that are each sound, but are not the pieces of one checkpoint."""

import fractions
import os
import pickle
import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import fsdpconv
from fsdpconv.readers.dcp import twins
from tests.support.common import assert_matches_case, assert_same, edit_json, on_gloo, read_folder, read_json, save_dcp


def refused(pattern, error=fsdpconv.DamagedError, source="ckpt"):
    with pytest.raises(error, match=pattern):
        fsdpconv.convert(source, "out")


def edit_metadata(path, change):
    metadata = pickle.loads(Path(path).read_bytes())
    change(metadata.state_dict_metadata)
    Path(path).write_bytes(pickle.dumps(metadata))


def swap(first, second):
    os.rename(first, "spare")
    os.rename(second, first)
    os.rename("spare", second)


def test_an_unfinished_later_save_is_refused():
    save_dcp({"fc.weight": torch.rand(2, 2)})
    Path("ckpt/.metadata.tmp").touch()
    assert fsdpconv.inspect("ckpt").codes == ["mixed-saves"]


def save_in_rows(tensors, **writing):
    def save(rank):
        mesh = init_device_mesh("cpu", (3,))
        shards = {name: distribute_tensor(t, mesh, [Shard(0)], src_data_rank=None) for name, t in tensors.items()}
        dcp.save(shards, storage_writer=dcp.FileSystemWriter("ckpt", **writing))

    on_gloo(3, save)


def test_one_ranks_file_copied_over_anothers_is_refused():
    save_in_rows({"fc.weight": torch.rand(12, 40), "fc.bias": torch.rand(120), "norm.weight": torch.ones(3000)})
    fsdpconv.convert("ckpt", "sound")
    shutil.copy("ckpt/__1_0.distcp", "ckpt/__2_0.distcp")
    refused("__1_0.distcp and .*__2_0.distcp are the same")
    assert fsdpconv.inspect("ckpt").codes == ["mixed-saves"]


@pytest.mark.parametrize("layers", [2, 200])  # A large .metadata is read in another way.
@pytest.mark.parametrize("wrong", ["relative_path", "offset"])
def test_a_chunk_that_is_said_to_lie_where_another_does_is_refused(layers, wrong):
    save_in_rows({f"{number}.weight": torch.rand(12, 40) for number in range(layers)})
    metadata = pickle.loads(Path("ckpt/.metadata").read_bytes())
    places = {(index.fqn, index.offset[0]): place for index, place in metadata.storage_data.items()}
    other = places["0.weight", 8] if wrong == "relative_path" else places["1.weight", 4]
    setattr(places["0.weight", 4], wrong, getattr(other, wrong))
    Path("ckpt/.metadata").write_bytes(pickle.dumps(metadata))
    refused("several chunks at byte")


def test_a_chunk_that_is_given_anothers_file_is_refused():
    tensors = {f"{number}.weight": torch.rand(12, 40) for number in range(2)}
    dcp.save(tensors, storage_writer=dcp.FileSystemWriter("ckpt", single_file_per_rank=False))
    metadata = pickle.loads(Path("ckpt/.metadata").read_bytes())
    first, second = metadata.storage_data.values()
    first.relative_path = second.relative_path
    Path("ckpt/.metadata").write_bytes(pickle.dumps(metadata))
    refused("several chunks at byte")


@pytest.mark.parametrize("beyond", [0, 100])
def test_a_chunk_whose_length_takes_in_the_next_does_not_get_that_ones_values(beyond):
    save_dcp({f"{number}.weight": torch.rand(12, 40) for number in range(3)})
    metadata = pickle.loads(Path("ckpt/.metadata").read_bytes())
    first, second, _ = sorted(metadata.storage_data.values(), key=lambda place: place.offset)
    first.length += second.length + beyond
    Path("ckpt/.metadata").write_bytes(pickle.dumps(metadata))
    refused("no whole item lies there")


def test_the_order_of_the_items_in_the_metadata_does_not_matter():
    save_in_rows(tensors := {f"{number}.weight": torch.rand(12, 40) for number in range(3)})
    metadata = pickle.loads(Path("ckpt/.metadata").read_bytes())
    metadata.storage_data = dict(reversed(metadata.storage_data.items()))
    Path("ckpt/.metadata").write_bytes(pickle.dumps(metadata))
    fsdpconv.convert("ckpt", "out")
    assert_same(read_folder("out"), tensors)


@pytest.mark.parametrize("differs", [False, True])
def test_files_that_are_rightly_alike_are_taken(differs):
    """Shards of constants, and files that differ in one place which no sample meets."""
    tensors = {f"{n}.weight": torch.rand(1, 900).repeat(30, 1) if differs else torch.ones(30, 900) for n in range(20)}
    tensors["0.weight"][:, 450] += torch.arange(30) * differs
    save_in_rows(tensors)
    fsdpconv.convert("ckpt", "out")
    assert_same(read_folder("out"), tensors)


def test_tied_weights_and_cloned_experts_in_files_of_their_own_are_taken():
    tied, experts = torch.rand(12, 40), torch.rand(1, 4, 40).repeat(3, 1, 1)
    tensors = {"a.weight": tied, "b.weight": tied, "experts.up_proj": experts}
    save_in_rows(tensors, single_file_per_rank=False)
    fsdpconv.convert("ckpt", "out")
    assert_same(read_folder("out"), tensors)


def test_many_pairs_of_equal_files_do_not_each_cost_a_pass_over_the_tensors(monkeypatch):
    model = {f"{number}.weight": torch.rand(4, 40) for number in range(40)}
    dcp.save({"model": model, "ema": model}, storage_writer=dcp.FileSystemWriter("ckpt", single_file_per_rank=False))
    monkeypatch.setattr(twins, "_shards", visited := Mock(wraps=twins._shards))
    assert "mixed-saves" not in fsdpconv.inspect("ckpt").codes
    assert visited.call_count == 2 * len(model)


def test_ranks_whose_metadata_disagrees(copy_case):
    def to_int32(entries):
        for entry in entries.values():
            if hasattr(entry, "properties"):
                entry.properties.dtype = torch.int32

    copy_case("dcp-rank-local-metadata")
    edit_metadata("ckpt/__2.metadata", to_int32)
    refused("disagree")


def test_a_chunk_of_another_dtype_of_the_same_width():
    save_dcp({"fc.weight": torch.rand(4, 4).half()})
    edit_metadata("ckpt/.metadata", lambda entries: setattr(entries["fc.weight"].properties, "dtype", torch.bfloat16))
    refused("found float16")


def test_slices_of_different_dtypes(copy_case):
    copy_case("ranks-xla-imitated")
    path = "ckpt/model_rank-00000001-of-00000002.pth"
    saved = torch.load(path, weights_only=False)
    torch.save(saved | {"model": {name: t.view(torch.int32) for name, t in saved["model"].items()}}, path)
    refused("different dtypes")


def test_two_files_of_one_rank(copy_case):
    copy_case("ranks-verl-fsdp2")
    shutil.copy("ckpt/model_world_size_3_rank_0.pt", "ckpt/model_world_size_3_rank_1.pt")
    refused("both saved by rank 0", fsdpconv.AmbiguousError)


def save_ranks(placement, **options):
    """Each of two ranks holds a tensor that is full of its number, plus one."""

    def work(rank):
        mesh = init_device_mesh("cpu", (2,))
        weight = DTensor.from_local(torch.full((2, 2), rank + 1.0), mesh, [placement], run_check=False)
        torch.save({"fc.weight": weight}, f"ckpt/rank{rank}.pt", **options)

    os.mkdir("ckpt")
    on_gloo(2, work)


def test_a_sum_that_lacks_a_term():
    save_ranks(Partial())
    assert fsdpconv.load_state_dict("ckpt")["fc.weight"].eq(3).all()
    os.remove("ckpt/rank1.pt")
    refused("missing")


def test_replicas_without_crcs_are_compared_by_value():
    save_ranks(Replicate(), _use_new_zipfile_serialization=False)
    refused(r"fc\.weight.*differ")


def test_an_index_that_lists_a_tensor_which_is_in_no_shard(copy_case):
    copy_case("bin-sharded-llama-bf16")
    path = "ckpt/pytorch_model.bin.index.json"
    homes = read_json(path)["weight_map"]
    edit_json(path, weight_map=homes | {"score.weight": next(iter(homes.values()))})
    refused(r"score\.weight")


def test_misnumbered_fairscale_files(copy_case):
    copy_case("flat-fairscale-unflattened")
    swap("ckpt/checkpoint_last-shard0.pt", "ckpt/checkpoint_last-shard2.pt")
    refused("misnumbered")


def test_xla_files_are_ordered_by_their_own_ranks(copy_case):
    copy_case("flat-xla-imitated")
    swap(*(f"ckpt/model_rank-0000000{rank}-of-00000002.pth" for rank in range(2)))
    fsdpconv.convert("ckpt", "out")
    assert_matches_case("out", "flat-xla-imitated")


def test_a_consolidated_file_of_another_step_is_no_copy_of_the_shards():
    save_dcp({"model": {"fc.weight": torch.zeros(2, 2)}}, "run/step-100")
    os.mkdir("run/step-200")
    torch.save({"fc.weight": torch.ones(2, 2)}, "run/step-200/pytorch_model.bin")
    refused("step-200", fsdpconv.AmbiguousError, "run")


class Packed:
    def __init__(self):
        self.codes, self.scale = torch.ones(2, dtype=torch.int8), fractions.Fraction(1, 3)


def test_an_object_in_the_place_of_a_weight_is_not_dropped():
    torch.save({"fc.weight": Packed(), "fc.bias": torch.ones(2)}, "model.pt")
    with pytest.raises(fsdpconv.UnsupportedError, match=r"fc\.weight"):
        fsdpconv.convert("model.pt", "out")
