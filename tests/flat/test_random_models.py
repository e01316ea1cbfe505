"""Random module trees in real FSDP1, back bit for bit."""

import os
import random
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import MixedPrecision, StateDictType

import fsdpconv
from tests.support.common import assert_same, on_gloo, randomize, save_dcp

MODELS_PER_WORLD = 50


def random_tree(rng, depth=0):
    if depth == 3 or (depth and rng.random() < 0.35):
        width = rng.randint(2, 4)
        return rng.choice(
            [nn.Linear(3, width), nn.Linear(3, 3, bias=False), nn.LayerNorm(width), nn.BatchNorm1d(width)]
        )
    module = nn.Module()
    for name in rng.sample("abcde", rng.randint(1, 3)):
        module.add_module(name, random_tree(rng, depth + 1))
    if rng.random() < 0.3:
        module.gain = nn.Parameter(torch.zeros(rng.choice([(1,), (5,), (2, 1, 3)])))
    return module


def build(seed):
    rng = random.Random(seed)
    model = random_tree(rng)
    squares = [m for m in model.modules() if isinstance(m, nn.Linear) and m.weight.shape == (3, 3)]
    if len(squares) > 1 and rng.random() < 0.7:
        first, second = rng.sample(squares, 2)
        second.weight = first.weight
    return randomize(model, seed)


def wrap(model, seed):
    rng = random.Random(-seed)
    modules = list(model.modules())[1:]
    owners = [p for m in model.modules() for p in m.parameters(recurse=False)]
    untied = [
        m for m in modules if not list(m.children()) and all(sum(p is q for q in owners) == 1 for p in m.parameters())
    ]
    ignored = rng.sample(untied, 1) if len(untied) > 1 and rng.random() < 0.3 else None
    chosen, least = {m for m in modules if rng.random() < 0.4}, rng.randint(5, 40)
    policy = rng.choice(
        [
            None,
            lambda module, recurse, nonwrapped_numel: recurse or module in chosen,
            lambda module, recurse, nonwrapped_numel: nonwrapped_numel >= least,
        ]
    )
    for name, child in list(model.named_children()):
        if rng.random() < 0.3:
            setattr(model, name, checkpoint_wrapper(child))
    precision = MixedPrecision(param_dtype=torch.bfloat16, _module_classes_to_ignore=()) if rng.random() < 0.3 else None
    options = {"ignored_modules": ignored, "use_orig_params": rng.random() < 0.5, "mixed_precision": precision}
    return FSDP(model, auto_wrap_policy=policy, device_id=torch.device("cpu"), **options)


@pytest.mark.parametrize("world", [2, 3, 5])
def test_every_tensor_comes_back(world):
    seeds = range(100 * world, 100 * world + MODELS_PER_WORLD)

    def work(rank):
        for seed in seeds:
            model = wrap(build(seed), seed)
            with FSDP.state_dict_type(model, StateDictType.LOCAL_STATE_DICT):
                state = model.state_dict()
            os.makedirs(f"ranks-{seed}", exist_ok=True)
            torch.save(state, f"ranks-{seed}/rank{rank}.pt")
            save_dcp({"model": state}, f"dcp-{seed}")

    on_gloo(world, work)
    for seed in seeds:
        expected = build(seed).state_dict()
        torch.save(randomize(build(seed), 1).state_dict(), "reference.pt")
        Path("factory.py").write_text(f"from {__name__} import build\ndef make(): return build({seed})\n")
        for source in (f"ranks-{seed}", f"dcp-{seed}"):
            for layout in ("factory.py:make", "reference.pt"):
                assert_same(fsdpconv.load_state_dict(source, layout=layout), expected)
