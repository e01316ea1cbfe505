"""Oracles and small real models."""

import datetime
import hashlib
import json
import multiprocessing
import pickle
import sys
import tempfile
import warnings
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from safetensors import deserialize
from safetensors.torch import load_file

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "fixtures"
CASES = FIXTURES / "cases"
COMMAND = [sys.executable, "-m", "fsdpconv"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=3", "--rdzv-backend=c10d"]
TORCHRUN += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
SIZES = {
    "vocab_size": 37,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 4,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
IDS = torch.arange(3, 11)[None]


def raw(tensor):
    return (
        torch.empty(tensor.shape, dtype=tensor.dtype)
        .copy_(tensor.detach())
        .view(-1)
        .view(torch.uint8)
        .numpy()
        .tobytes()
    )


def assert_same(found, expected):
    assert sorted(found) == sorted(expected)
    for name, tensor in expected.items():
        assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape), name
        assert not tensor.numel() or raw(found[name]) == raw(tensor), name


def read_folder(folder):
    return {name: t for path in Path(folder).glob("*.safetensors") for name, t in load_file(path).items()}


def load_without(package, path):
    """A torch file that names classes of a trainer which is not installed."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            if module.startswith(package):
                return type(name, (), {"__init__": lambda *_: None})
            return super().find_class(module, name)

    return torch.load(path, weights_only=False, pickle_module=SimpleNamespace(Unpickler=Unpickler, __name__="lenient"))


def read_json(path):
    return json.loads(Path(path).read_text())


def edit_json(path, **changes):
    Path(path).write_text(json.dumps(read_json(path) | changes))


def snapshot(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def assert_matches_case(folder, name):
    """Compare a converted folder with the hashes that a fixture recorded before its model was sharded."""
    case, found = read_json(CASES / name / "case.json"), {}
    for path in Path(folder).glob("*.safetensors"):
        for key, t in deserialize(path.read_bytes()):
            found[key] = {"dtype": t["dtype"], "shape": t["shape"], "sha256": hashlib.sha256(t["data"]).hexdigest()}
    assert found == {
        key: t for key, t in case["tensors"].items() if key in found or key not in case.get("optional", ())
    }


def randomize(model, seed=0):
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.copy_(torch.randn(parameter.shape, generator=generator) * 0.3)
    return model.eval()


def language_model(kind="llama", seed=0, **changes):
    config = transformers.AutoConfig.for_model(kind, **SIZES | changes)
    return randomize(transformers.AutoModelForCausalLM.from_config(config), seed)


def save_config(model, folder="base"):
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)


def save_dcp(state, folder="ckpt", **options):
    with warnings.catch_warnings(action="ignore"):
        writer = dcp.FileSystemWriter(folder, sync_files=False, **options)
        dcp.save(state, storage_writer=writer, no_dist=not dist.is_initialized())


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=IDS).logits


def load_strictly(folder, loader=transformers.AutoModelForCausalLM):
    model, info = loader.from_pretrained(folder, output_loading_info=True)
    assert not info["missing_keys"] and not info["unexpected_keys"]
    return model


def fork(target, *arguments):
    process = multiprocessing.get_context("fork").Process(target=target, args=arguments)
    process.start()
    return process


def on_gloo(world, work):
    """Run work(rank) in forked processes that form a gloo group."""

    def member(rank, store):
        warnings.simplefilter("ignore")
        dist.init_process_group("gloo", f"file://{store}", datetime.timedelta(seconds=180), world, rank)
        work(rank)
        dist.barrier()

    with tempfile.TemporaryDirectory() as scratch:
        processes = [fork(member, rank, f"{scratch}/store") for rank in range(world)]
        for process in processes:
            process.join()
    assert [process.exitcode for process in processes] == [0] * world


def real_warnings(result):
    """Most of the models made here have no tokenizer."""
    return [warning for warning in result.warnings if not warning.startswith("No tokenizer was found")]
