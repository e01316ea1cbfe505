"""Short runs with Adam, and torch's own loading of what to-dcp writes."""

import copy
import os
import sys
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from tests.support.common import FIXTURES, IDS, randomize

SETTINGS = {"lr": 0.02, "betas": (0.7, 0.8), "weight_decay": 0.3}


def use_real_trainers():
    """For a forked process. The makers of the fixtures know how to run them on a CPU."""
    os.environ.update(TORCHDYNAMO_DISABLE="1", DS_ACCELERATOR="cpu")
    sys.path += [str(Path(sys.prefix, "trainers")), str(FIXTURES / "make")]


def all_in_one(model):
    return [{"params": [p for p in model.parameters() if p.requires_grad]}]


def vectors_apart(model):
    trained = all_in_one(model)[0]["params"]
    vectors = {"params": [p for p in trained if p.ndim < 2], "weight_decay": 0.0, "lr": 0.05}
    return [{"params": [p for p in trained if p.ndim > 1]}, vectors]


def adam(model, groups=all_in_one, **settings):
    return torch.optim.AdamW(groups(model), **SETTINGS | settings)


def loss(model, number):
    """Every rank has the same batch, so that a step does not depend on their number."""
    ids = (IDS + 5 * number) % 30
    return model(input_ids=ids, labels=ids).loss


def step(model, optimizer, *numbers):
    for number in numbers:
        loss(model, number).backward()
        optimizer.step()
        optimizer.zero_grad()


def trained(model, groups=all_in_one, **settings):
    step(model, optimizer := adam(model, groups, **settings), 0, 1)
    return optimizer


def resumed(model, groups=all_in_one, folder="out", **settings):
    """A copy with other weights and an optimizer with the default settings, into which the folder is loaded."""
    model = randomize(copy.deepcopy(model), seed=9)
    optimizer = torch.optim.AdamW([{"params": group["params"]} for group in groups(model)], **settings)
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id=folder, no_dist=True)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    return model, optimizer


def assert_goes_on(model, optimizer, groups=all_in_one, **settings):
    """From `out`, the third step is the one that this unbroken run takes."""
    other, its_optimizer = resumed(model, groups, **settings)
    step(model, optimizer, 2)
    step(other, its_optimizer, 2)
    torch.testing.assert_close(other.state_dict(), model.state_dict(), atol=2e-4, rtol=0)


def read_dcp(folder):
    described = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    state = {name: torch.empty(t.size, dtype=t.properties.dtype) for name, t in described.items() if hasattr(t, "size")}
    dcp.load(state, checkpoint_id=folder, no_dist=True, planner=dcp.DefaultLoadPlanner(flatten_state_dict=False))
    return state
