"""Write a Llama-shaped checkpoint of benchmark size with torch's own writers.

    python make_checkpoint.py OUT [--format dcp|ranks|bin|flat|zero|megatron|mp] [--layers 22] [--ranks 4]
        [--dtype bfloat16] [--optimizer] [--columns] [--experts N] [--distinct N] [--check FOLDER [--cast DTYPE]]

The defaults give the 1.1B-parameter shape (2.2 GB in bfloat16). `--columns` cuts the row-parallel matrices along
dimension 1, as tensor parallelism does. `--experts N` makes a narrow mixture-of-experts model, for very many small
chunks. `--distinct N` repeats N sets of values, so that a checkpoint can be larger than memory. `--check` writes
nothing: it compares a converted folder with the values that these options give.
"""

import argparse
import json
import tempfile
import warnings
import zlib
from functools import cache
from pathlib import Path

import other_trainers
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.multiprocessing as mp
from safetensors import safe_open
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import StateDictType
from torch.distributed.tensor import DTensor, Shard


def shapes(args):
    if args.format == "megatron":
        yield from other_trainers.moe_shapes(args.layers).items()
        return
    hidden, inner, kv, vocab = (128, 64, 64, 4096) if args.experts else (2048, 5632, 256, 32000)
    yield "model.embed_tokens.weight", [vocab, hidden]
    for index in range(args.layers):
        layer = f"model.layers.{index}"
        for name, rows in (("q", hidden), ("k", kv), ("v", kv), ("o", hidden)):
            yield f"{layer}.self_attn.{name}_proj.weight", [rows, hidden]
        for mlp in [f"mlp.experts.{e}" for e in range(args.experts)] or ["mlp"]:
            yield f"{layer}.{mlp}.gate_proj.weight", [inner, hidden]
            yield f"{layer}.{mlp}.up_proj.weight", [inner, hidden]
            yield f"{layer}.{mlp}.down_proj.weight", [hidden, inner]
        if args.experts:
            yield f"{layer}.mlp.gate.weight", [args.experts, hidden]
            yield from ((f"{layer}.self_attn.{name}_norm.weight", [32]) for name in "qk")
        yield f"{layer}.input_layernorm.weight", [hidden]
        yield f"{layer}.post_attention_layernorm.weight", [hidden]
    yield "model.norm.weight", [hidden]
    yield "lm_head.weight", [vocab, hidden]


def config(args):
    """TinyLlama's sizes, or those of a narrow Qwen3-MoE."""
    if not args.experts:
        fields = {
            "model_type": "llama",
            "architectures": ["LlamaForCausalLM"],
            "vocab_size": 32000,
            "hidden_size": 2048,
        }
        fields |= {"intermediate_size": 5632, "num_attention_heads": 32, "num_key_value_heads": 4}
    else:
        fields = {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"], "vocab_size": 4096}
        fields |= {"hidden_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
        fields |= {"num_experts": args.experts, "moe_intermediate_size": 64}
    return fields | {"num_hidden_layers": args.layers}


def axis_of(name, args):
    return int(args.columns and name.endswith(("o_proj.weight", "down_proj.weight")))


def random_values(shape, seed, dtype):
    return (
        torch.empty(shape).uniform_(-0.1, 0.1, generator=torch.Generator().manual_seed(seed)).to(getattr(torch, dtype))
    )


repeated_values = cache(random_values)


def local_shard(name, shape, rank, args):
    shape = tuple(size // args.ranks if axis == axis_of(name, args) else size for axis, size in enumerate(shape))
    seed = zlib.crc32(name.encode()) % (args.distinct or 1 << 24) * args.ranks + rank
    return (repeated_values if args.distinct else random_values)(shape, seed, args.dtype)


def whole(name, shape, args):
    return torch.cat([local_shard(name, shape, rank, args) for rank in range(args.ranks)], axis_of(name, args))


def save_dtensors(rank, args):
    mesh = init_device_mesh("cpu", (args.ranks,))
    weights = {
        name: DTensor.from_local(
            local_shard(name, shape, rank, args), mesh, [Shard(axis_of(name, args))], run_check=False
        )
        for name, shape in shapes(args)
    }
    if args.format == "ranks":
        torch.save(weights, args.out / f"model_world_size_{args.ranks}_rank_{rank}.pt")
        return
    state = {"model": weights}
    if args.optimizer:
        state["optimizer"] = {"state": {name: {"exp_avg": w, "exp_avg_sq": w} for name, w in weights.items()}}
    dcp.save(state, checkpoint_id=args.out)


def save_flat(rank, args):
    root = torch.nn.Module()
    for name, shape in shapes(args):
        module = root
        for step in name.split(".")[:-1]:
            if not hasattr(module, step):
                module.add_module(step, torch.nn.Module())
            module = getattr(module, step)
        module.weight = torch.nn.Parameter(whole(name, shape, args))
    for name, layer in list(root.model.layers.named_children()):
        root.model.layers.add_module(name, FSDP(layer, device_id=torch.device("cpu")))
    model = FSDP(root, device_id=torch.device("cpu"))
    with FSDP.state_dict_type(model, StateDictType.LOCAL_STATE_DICT):
        torch.save(model.state_dict(), args.out / f"rank{rank}.pt")
    if rank == 0:
        layout = {"version": 1, "tensors": [{"name": name, "shape": shape} for name, shape in shapes(args)]}
        (args.out / "layout.json").write_text(json.dumps(layout))


def save_rank(rank, args, rendezvous):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=args.ranks)
    (save_flat if args.format == "flat" else save_dtensors)(rank, args)
    dist.barrier()
    dist.destroy_process_group()


def save_bin(args):
    everything, homes = list(shapes(args)), {}
    per_file = -(-len(everything) // args.ranks)
    for number in range(args.ranks):
        file = f"pytorch_model-{number + 1:05}-of-{args.ranks:05}.bin"
        part = {name: whole(name, shape, args) for name, shape in everything[number * per_file :][:per_file]}
        torch.save(part, args.out / file)
        homes |= dict.fromkeys(part, file)
    (args.out / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": homes}))


def check(args):
    wanted, dtype = dict(shapes(args)), getattr(torch, args.cast or args.dtype)
    for path in sorted(args.check.glob("*.safetensors")):
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118 - not a dict
                if not torch.equal(file.get_tensor(name), whole(name, wanted.pop(name), args).to(dtype)):
                    raise SystemExit(f"{name} is wrong")
    if wanted:
        raise SystemExit(f"{len(wanted)} tensors are missing")


def check_dcp(args):
    """As torch loads it, one parameter at a time."""
    for name, shape in shapes(args):
        wanted = {f"model.{name}": (weight := whole(name, shape, args))}
        wanted |= {f"optimizer.state.{name}.{key}": each for key, each in other_trainers.moments_of(weight).items()}
        with warnings.catch_warnings(action="ignore"):
            dcp.load(found := {key: torch.empty_like(weight) for key in wanted}, checkpoint_id=args.check, no_dist=True)
        if not all(torch.equal(found[key], wanted[key]) for key in wanted):
            raise SystemExit(f"{name} is wrong")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--format", default="dcp", choices=["dcp", "ranks", "bin", "flat", "zero", "megatron", "mp"])
    parser.add_argument("--layers", type=int, default=22)
    parser.add_argument("--ranks", type=int, default=4, choices=[1, 2, 4, 8, 16])
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float32"])
    parser.add_argument("--optimizer", action="store_true")
    parser.add_argument("--columns", action="store_true")
    parser.add_argument("--experts", type=int, default=0)
    parser.add_argument("--distinct", type=int, default=0)
    parser.add_argument("--check", type=Path)
    parser.add_argument("--cast")
    args = parser.parse_args()
    if args.check:
        (check_dcp if (args.check / ".metadata").exists() else check)(args)
        return
    args.out.mkdir(parents=True)
    (args.out / "config.json").write_text(json.dumps(config(args)))  # The makers for Megatron write their own.
    listed = dict(shapes(args))
    alone = {
        "bin": lambda: save_bin(args),
        "zero": lambda: other_trainers.save_zero(
            args.out, listed, lambda n: whole(n, listed[n], args), args.ranks, args.optimizer
        ),
        "megatron": lambda: other_trainers.save_megatron(args.out, lambda n: whole(n, listed[n], args), args.layers),
        "mp": lambda: other_trainers.save_megatron_ranks(args.out, lambda n: whole(n, listed[n], args), args.layers),
    }
    if args.format in alone:
        alone[args.format]()
        return
    with tempfile.TemporaryDirectory() as scratch:
        mp.start_processes(save_rank, (args, f"{scratch}/rendezvous"), args.ranks, start_method="fork")


if __name__ == "__main__":
    main()
