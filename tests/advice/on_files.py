"""Advice on sources, flat parameters and OUT."""

import json
import os
import shutil
from pathlib import Path

import torch

import fsdpconv
from tests.advice.scenario import (
    advises,
    config_like,
    holds,
    stored,
    succeeds,
)
from tests.support.common import (
    CASES,
    assert_matches_case,
    assert_same,
    read_folder,
)

PLAIN = "to-safetensors ckpt out"
WEIGHTS = {"fc.weight": torch.arange(6.0).view(2, 3)}


def in_file(state):
    os.mkdir("ckpt")
    torch.save(state, "ckpt/model.pt")
    return holds(WEIGHTS)


@advises("whose values only its own code can compute", PLAIN, "--exclude odd.*")
def a_sparse_tensor():
    return in_file(WEIGHTS | {"odd.weight": torch.eye(2).to_sparse()})


@advises("which is not supported. Use --exclude", PLAIN, "--exclude odd.*")
def an_unknown_dtype():
    return in_file(WEIGHTS | {"odd.weight": torch.empty(2, dtype=torch.bits8)})


@advises("safetensors cannot hold", PLAIN, "--exclude odd.*", "to-torch ckpt out.pt")
def complex128():
    state = WEIGHTS | {"odd.weight": torch.ones(2, dtype=torch.complex128)}
    return in_file(state), lambda: assert_same(torch.load("out.pt"), state)


@advises("or --exclude it by name", PLAIN, "--exclude odd.weight")
def an_object_for_a_weight():
    return in_file(WEIGHTS | {"odd.weight": Holder()})


class Holder:
    def __init__(self):
        self.inner = torch.ones(2)


@advises("would both be named", f"{PLAIN} --rename other=fc", "--exclude other.*")
def one_name_twice():
    return in_file(WEIGHTS | {"other.weight": torch.ones(2)})


@advises("`fsdpconv inspect --tensors` lists the names", f"{PLAIN} --include typo", "inspect ckpt --tensors")
def nothing_selected():
    in_file(WEIGHTS)
    return succeeds


@advises("holds several sets of weights", PLAIN, "--key actor")
def two_sets():
    return in_file({"actor": WEIGHTS, "critic": {"fc.weight": torch.ones(2, 3)}})


@advises("--key chooses others", PLAIN, "--key ema")
def an_average_beside_the_weights():
    return in_file({"ema": WEIGHTS, "model": {"fc.weight": torch.ones(2, 3)}})


@advises("has nothing under --key", f"{PLAIN} --key typo", "--key ema")
def a_mistyped_key():
    return an_average_beside_the_weights()


@advises("Choose a deeper --key", f"{PLAIN} --key model", "--key model.a")
def one_dotted_name():
    return in_file({"model": {"a": WEIGHTS, "a.fc.weight": torch.ones(2)}})


@advises("--key . keeps the whole top level", PLAIN, "--key .")
def a_counter():
    in_file((state := WEIGHTS | {"step": torch.tensor(3)}) | {"name": "run"})
    return holds(state)


@advises("To export this state itself", PLAIN, "--key optimizer")
def an_optimizer_alone():
    in_file({"optimizer": {"state": {0: {"exp_avg": torch.ones(2)}}}})
    return holds({"state.0.exp_avg": torch.ones(2)})


@advises("to-torch also writes other values", f"{PLAIN} --key info", "to-torch ckpt out.pt --key info")
def no_tensors():
    in_file({"model": WEIGHTS, "info": {"step": 3}})
    return lambda: torch.testing.assert_close(torch.load("out.pt"), {"step": 3})


@advises("`fsdpconv check` reads them", "inspect ckpt", "check ckpt")
def values_unread():
    return nothing_selected()


def run_of(*steps):
    for step in steps:
        stored(WEIGHTS if step == steps[-1] else {"fc.weight": torch.ones(2, 3)}, f"ckpt/step-{step}")


@advises("or choose with --step latest", PLAIN, "--step latest", "--step 2", "--step all")
def several_steps():
    run_of(1, 2)
    return holds(WEIGHTS), holds(WEIGHTS), lambda: assert_same(read_folder("out/step-2"), WEIGHTS)


@advises("Pass --overwrite to convert the steps again", "to-safetensors ckpt kept --step all", "--overwrite")
def a_step_that_was_done():
    run_of(1)
    fsdpconv.convert("ckpt", "kept", step="all", dtype="fp16")
    return lambda: assert_same(read_folder("kept/step-1"), WEIGHTS)


@advises("--overwrite converts it again", "to-safetensors ckpt kept --step all", "--overwrite")
def a_step_that_is_current():
    run_of(1)
    fsdpconv.convert("ckpt", "kept", step="all")
    return lambda: assert_same(read_folder("kept/step-1"), WEIGHTS)


@advises("do not have the same tensors", "average a b out", "--exclude extra.*")
def an_extra_tensor_in_one():
    stored(WEIGHTS | {"extra.weight": torch.ones(2)}, "a")
    return stored(WEIGHTS, "b")


@advises("Pass --overwrite to replace its model", "to-safetensors ckpt kept", "--overwrite")
def an_occupied_folder():
    in_file(WEIGHTS)
    fsdpconv.convert("ckpt", "kept", dtype="fp16")
    return lambda: assert_same(read_folder("kept"), WEIGHTS)


@advises("Pass --overwrite to replace it,", "to-torch ckpt kept.pt", "--overwrite")
def an_occupied_file():
    in_file(WEIGHTS)
    Path("kept.pt").touch()
    return lambda: assert_same(torch.load("kept.pt"), WEIGHTS)


@advises("workers: lower --max-shard-size", f"{PLAIN} --part 0/2 --dry-run", "--max-shard-size 30")
def idle_workers():
    in_file(WEIGHTS | {"other.weight": torch.ones(2, 3)})
    return succeeds


def flat(case="flat-111-gpt2-tied"):
    shutil.copytree(CASES / case, ".", dirs_exist_ok=True)
    fsdpconv.inspect("ckpt", model="model", save_layout="layout.json")
    return lambda: assert_matches_case("out", case)


BY_LAYOUT = "--model model --layout layout.json"
advises("holds FSDP1 flat parameters", PLAIN, "--model model", BY_LAYOUT)(flat)


@advises("(pass --model or --layout)", "inspect ckpt", "--model model", "--layout layout.json")
def flat_inspected():
    flat()
    return succeeds


advises("which store no names or shapes", "check ckpt", "--model model", "--layout layout.json")(flat_inspected)


@advises("There is no config.json to build the model from", "inspect plain --save-layout new.json", "--model model")
def no_layout_to_save():
    flat()
    fsdpconv.to_torch("ckpt", "plain/model.pt", model="model")
    return lambda: Path("new.json").stat()


@advises("writes it out to be corrected", f"{PLAIN} --model wrong", BY_LAYOUT)
def flat_with_another_config():
    judge = flat()
    config_like("model", vocab_size=5)
    return judge


@advises("writes one for --layout", f"{PLAIN} --layout model/config.json", BY_LAYOUT)
def no_layout():
    return flat()


@advises("names no class", f"{PLAIN} --model wrong", "--layout layout.json")
def flat_without_a_class():
    judge = flat()
    config_like("model", architectures=None)
    return judge


@advises("cannot build the model in", f"{PLAIN} --model wrong", "--layout layout.json")
def flat_of_an_unknown_class():
    judge = flat()
    config_like("model", architectures=["Mine"])
    return judge


@advises("reorder that file's lines by hand", f"{PLAIN} --model model", "--layout layout.json")
def an_order_by_the_stamp():
    return flat("flat-20-llama-428-order-dcp")


@advises("a lost last rank goes unseen", PLAIN, "--model model")
def shards_without_global_shapes():
    shutil.copytree(CASES / "hfshard-uneven", ".", dirs_exist_ok=True)
    return lambda: assert_matches_case("out", "hfshard-uneven")


@advises("in two ways. Mark its ties", f"{PLAIN} --layout vague.json", "--layout marked.json")
def a_tie_or_a_buffer():
    values = torch.arange(4.0)
    in_file({"flat_param": values.clone(), "inner.flat_param": values.clone(), "scale": values.clone()})
    rows = [{"name": "inner.weight", "shape": [4]}, {"name": "head.weight", "shape": [4], "tied_to": "inner.weight"}]
    for name, marks in (("vague.json", {}), ("marked.json", {"buffer": True})):
        Path(name).write_text(json.dumps({"version": 1, "tensors": [*rows, {"name": "scale", "shape": [4]} | marks]}))
    return holds(dict.fromkeys(("inner.weight", "head.weight", "scale"), values))
