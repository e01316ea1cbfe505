"""Checkpoints are data: what they say is neither run, nor followed out of their folder, nor allocated."""

import json
import os
import pickle
import resource
import subprocess
import zipfile
from collections import OrderedDict
from pathlib import Path

import pytest
import torch

import fsdpconv
from tests.support.common import COMMAND, assert_matches_case, assert_same, edit_json, read_json, save_dcp


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


TRAPS = [
    Calls(os.system, "touch sprung"),
    Calls(eval, "open('sprung', 'w')"),
    Calls(subprocess.run, ["touch", "sprung"]),
    Calls(getattr, Calls(Path, "sprung"), "touch"),
]


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_runs_nothing(zipped, cli):
    weights = {"fc.weight": torch.rand(2, 2)}
    torch.save({"model": weights, "optimizer": {"traps": TRAPS}}, "w.pt", _use_new_zipfile_serialization=zipped)
    assert_same(fsdpconv.load_state_dict("w.pt"), weights)
    assert "Wrote None" in cli("to-torch", "w.pt", "state.pt", "--key", "optimizer").err
    assert torch.load("state.pt", weights_only=True) == {"traps": [None] * 4}
    assert not Path("sprung").exists()


def rewrite_metadata(change):
    metadata = pickle.loads(Path("ckpt/.metadata").read_bytes())
    change(metadata)
    Path("ckpt/.metadata").write_bytes(pickle.dumps(metadata))


def test_dcp_metadata_runs_nothing():
    save_dcp(weights := {"fc.weight": torch.rand(2, 2)})
    rewrite_metadata(lambda metadata: setattr(metadata, "storage_meta", TRAPS))
    assert_same(fsdpconv.load_state_dict("ckpt"), weights)
    assert not Path("sprung").exists()


@pytest.mark.parametrize("name", ["../outside", "a/../../outside", "{tmp}/outside", "..\\outside", "a\0b"])
def test_file_names_cannot_leave_the_folder(name, cli, tmp_path):
    name = name.format(tmp=tmp_path)
    save_dcp({"fc.weight": torch.rand(2, 2)})
    os.rename("ckpt/__0_0.distcp", "outside")
    rewrite_metadata(lambda metadata: [setattr(info, "relative_path", name) for info in metadata.storage_data.values()])
    assert "outside its folder" in cli("to-safetensors", "ckpt", "out", status=1).err
    Path("indexed").mkdir()
    Path("indexed/pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": {"fc.weight": name}}))
    assert "outside its folder" in cli("to-safetensors", "indexed", "out", status=1).err


@pytest.mark.parametrize("case", ["dcp-llama-uneven", "bin-sharded-llama-bf16"])
def test_symlinked_files_work_as_in_the_hub_cache(case, copy_case):
    copy_case(case)
    Path("snapshot").mkdir()
    for number, path in enumerate(list(Path("ckpt").iterdir())):
        Path("snapshot", path.name).symlink_to(f"../{path.rename(f'{number:040}')}")
    fsdpconv.convert("snapshot", "out")
    assert_matches_case("out", case)


LONG = "k" * 50_000


def test_a_stack_that_claims_millions_of_experts():
    torch.save({"model.layers.0.mlp.experts.down_proj": torch.ones(1, 1, 1).expand(50_000_000, 1, 1)}, "w.pt")
    Path("config.json").write_text('{"model_type": "qwen3_moe", "num_hidden_layers": 1}')
    with pytest.raises(fsdpconv.Error):
        fsdpconv.convert(".", "out")


def doubling(container, levels=80, node=None):
    node = node or torch.ones(1)
    for _ in range(levels):
        node = container(node)
    return node


def save_pickle(data):
    with zipfile.ZipFile("w.pt", "w") as archive:
        archive.writestr("w/data.pkl", b"\x80\x02" + data + b".")


def save_circle():
    circle = {"w": torch.ones(1)}
    circle["again"] = circle
    torch.save(circle, "w.pt")


def save_huge_dcp():
    save_dcp({"fc.weight": torch.rand(2, 2)})

    def inflate(metadata):
        entry = metadata.state_dict_metadata["fc.weight"]
        entry.size = entry.chunks[0].sizes = torch.Size([2**30, 2**20])

    rewrite_metadata(inflate)
    os.rename("ckpt", "w.pt")


def save_sparse_metadata():
    with open(".metadata", "wb") as file:
        file.seek(2**32)
        file.write(b".")


BOMBS = {
    "metadata size": save_sparse_metadata,
    "memo index": lambda: save_pickle(b"Nr\xff\xff\xff\x7f"),
    "memo index, late": lambda: save_pickle(b"N0" * 200_000 + b"Nr\xff\xff\xff\x7f"),
    "byte array": lambda: save_pickle(b"\x96" + (2**36).to_bytes(8, "little")),
    "deep tuple as a key": lambda: save_pickle(b"})" + b"\x85" * 1_000_000 + b"Ns"),
    "shared tuple as a key": lambda: save_pickle(b"})" + b"2\x86" * 60 + b"Ns"),
    "deep tuple, late": lambda: save_pickle(b"N0" * 50_000 + b"})" + b"\x85" * 300_000 + b"Ns"),
    "shared tuple in a set": lambda: save_pickle(b"\x8f()" + b"2\x86" * 60 + b"\x90"),
    "shared tuple in set()": lambda: save_pickle(b"cbuiltins\nset\n])" + b"2\x86" * 60 + b"a\x85R"),
    "keys of one hash": lambda: save_pickle(
        b"}(" + b"".join(b"\x8a\x0a%sN" % (n * (2**61 - 1)).to_bytes(10, "little") for n in range(100_000)) + b"u"
    ),
    "empty sets": lambda: save_pickle(b"(" + b"\x8f" * 3_000_000 + b"l"),
    "copied arguments": lambda: save_pickle(b"cx\ny\nq\x00(" + b"N" * 100_000 + b"tq\x01" + b"h\x00h\x01R" * 10_000),
    "long names": lambda: torch.save(doubling(lambda node: {LONG: node}, 60, [torch.ones(1)] * 3000), "w.pt"),
    "many views": lambda: torch.save(dict.fromkeys(map(str, range(1000)), torch.ones(1).expand(2**25)), "w.pt"),
    "deep lists": lambda: save_pickle(b"]" * 100_000 + b"a" * 99_999),
    "shared lists": lambda: torch.save(doubling(lambda node: [node, node], 50), "w.pt"),
    "deep dicts": lambda: torch.save(doubling(lambda node: {"a": node}), "w.pt"),
    "circle": save_circle,
    "expanded view": lambda: torch.save({"w": torch.ones(1).expand(2**40)}, "w.pt"),
    "world size": lambda: torch.save({"w": torch.ones(1)}, "model_world_size_9999999999_rank_0.pt"),
    "chunk size": save_huge_dcp,
    "header size": lambda: Path("w.safetensors").write_bytes((2**31).to_bytes(8, "little") + b"{}"),
}


@pytest.mark.parametrize("bomb", BOMBS)
def test_claims_past_the_limits_are_refused_under_a_memory_cap(bomb):
    BOMBS[bomb]()
    done = subprocess.run(
        [*COMMAND, "to-safetensors", ".", "out"],
        capture_output=True,
        text=True,
        timeout=60,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (400 << 20, 400 << 20)),
    )
    assert done.returncode == 1 and done.stderr.startswith("error: ")
    assert "Traceback" not in done.stderr and "emory" not in done.stderr


def test_a_config_cannot_bring_code_in_unasked(copy_case, cli):
    copy_case("flat-213-local-dcp-llama")
    Path("model/custom.py").write_text(
        "open('sprung', 'w').close()\nfrom transformers import LlamaForCausalLM\nclass Mine(LlamaForCausalLM): pass\n"
    )
    edit_json("model/config.json", architectures=["Mine"], auto_map={"AutoModelForCausalLM": "custom.Mine"})
    assert "--trust-remote-code" in cli("to-safetensors", "ckpt", "out", "--model", "model", status=1).err
    assert not Path("sprung").exists()
    trusting = [*COMMAND, "to-safetensors", "ckpt", "out", "--model", "model", "--trust-remote-code"]
    subprocess.run(trusting, check=True, env=os.environ | {"HF_MODULES_CACHE": os.path.abspath("modules")})
    assert Path("sprung").exists() and read_json("out/config.json")["architectures"] == ["Mine"]
    assert_matches_case("out", "flat-213-local-dcp-llama")


def test_running_out_of_memory_is_not_called_corruption(monkeypatch, cli):
    def exhausted(*_):
        raise MemoryError

    save_dcp({"fc.weight": torch.rand(2, 2)})
    monkeypatch.setattr("fsdpconv.containers.unpickler.record_class", exhausted)
    assert "Out of memory" in cli("inspect", "ckpt", status=1).err


@pytest.mark.parametrize("protocol", [1, 2, 4])
def test_sound_containers_of_every_kind_pass_the_guard(protocol):
    state = {
        "a": {3: {(1, "x"): 2.5}, 1.5: None},
        "b": {"x", 4},
        "c": OrderedDict(z=1),
        "d": {n * 7: n for n in range(50_000)},
    }
    torch.save({"model": {"fc.weight": torch.ones(1)}, "optimizer": state}, "w.pt", pickle_protocol=protocol)
    fsdpconv.to_torch("w.pt", "state.pt", key="optimizer")
    assert torch.load("state.pt") == state


@pytest.mark.parametrize("protocol", [2, 4])
def test_unusual_keys_beside_the_weights_are_no_damage(protocol):
    keys = [frozenset({1, 2}), *(tuple(range(n, n + 2000)) for n in range(20))]
    extra = [dict.fromkeys(keys), set(keys), *({LONG: n} for n in range(2000))]
    torch.save({"model": {"fc.weight": torch.ones(1)}, "extra": extra}, "w.pt", pickle_protocol=protocol)
    assert fsdpconv.convert("w.pt", "out").tensors == 1
