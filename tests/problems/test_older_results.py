"""What an earlier run has left in OUT must not stay in force, nor spare the new one its checks."""

import os
import signal
from pathlib import Path

import fsspec
import pytest
import torch
from safetensors.torch import save_file

import fsdpconv
from tests.problems.cases import publish, tokenizer
from tests.support.common import fork, language_model, save_dcp, snapshot


@pytest.mark.parametrize("out", ["out", "memory://older-result"])
def test_overwrite_removes_what_a_loader_would_open_and_nothing_else(out):
    publish(language_model(seed=1), "older")
    tokenizer(chat_template={"default": "OLD", "tools": "OLD"}).save_pretrained("older")
    spared = {"README.md": b"mine", "my_vocab.csv": b"mine", "eval_results.json": b"{}", "plots/loss.svg": b"mine"}
    files, root = fsspec.url_to_fs(out)
    for name, data in (snapshot("older") | spared | {"added_tokens.json": b'{"<old>": 37}'}).items():
        files.makedirs(os.path.dirname(f"{root}/{name}"), exist_ok=True)
        files.pipe_file(f"{root}/{name}", data)
    save_dcp(publish(language_model()).state_dict())
    Path("base/generation_config.json").unlink()
    fsdpconv.convert("ckpt", out, model="base", overwrite=True)
    fsdpconv.convert("ckpt", "fresh", model="base")
    assert {path.removeprefix(f"{root}/"): files.cat_file(path) for path in files.find(root)} == snapshot(
        "fresh"
    ) | spared


def test_a_run_that_was_killed_after_writing_nan_is_refused_when_it_is_resumed():
    state = publish(language_model()).state_dict()
    state["lm_head.weight"][0, 0] = torch.nan  # It goes into the first shard.
    save_dcp(state)
    options = {"model": "base", "max_shard_size": "3kb", "resume": True}

    def die(done, total):
        if done > total // 2:
            os.kill(os.getpid(), signal.SIGKILL)

    fork(lambda: fsdpconv.convert("ckpt", "out", progress=die, **options)).join()
    assert list(Path().glob(".out*/*/files/model-00001-*"))
    with pytest.raises(fsdpconv.DamagedError, match=r"lm_head\.weight"):
        fsdpconv.convert("ckpt", "out", **options)


def test_a_refusal_leaves_no_shard_behind_a_url():
    state = publish(language_model()).state_dict()
    state["model.norm.weight"][0] = torch.nan
    save_dcp(state)
    with pytest.raises(fsdpconv.DamagedError, match="NaN"):
        fsdpconv.convert("ckpt", "memory://refused", model="base", max_shard_size="3kb")
    assert [path for path in fsspec.filesystem("memory").find("/refused") if ".fsdpconv-partial" not in path] == []


def test_a_folder_is_pushed_as_it_is_only_if_it_loads():
    model = publish(language_model())
    publish(model, "wrapped")
    save_file({f"net.{name}": tensor for name, tensor in model.state_dict().items()}, "wrapped/model.safetensors")
    with pytest.raises(fsdpconv.UnsupportedError, match="--allow unconverted"):
        fsdpconv.push("wrapped", "me/model", dry_run=True)
    fsdpconv.convert("wrapped", "out")
    assert fsdpconv.push("out", "me/model", dry_run=True).loads
    fsdpconv.convert("base", "part", exclude="lm_head.*")
    with pytest.raises(fsdpconv.DamagedError, match="--allow missing"):
        fsdpconv.push("part", "me/model", dry_run=True)
