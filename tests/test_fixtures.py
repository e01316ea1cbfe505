"""Every fixture, against the values that its model had before it was sharded."""

import re
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file

import fsdpconv
from tests.support.common import CASES, assert_matches_case, assert_same, read_folder, read_json, snapshot

ALL = {path.parent.name: read_json(path) for path in sorted(CASES.glob("*/case.json"))}
SOUND = [name for name, case in ALL.items() if "error" not in case and "command" not in case]


@pytest.fixture
def case(name, monkeypatch):
    monkeypatch.chdir(CASES / name)
    before = snapshot(CASES / name)
    yield ALL[name]
    assert snapshot(CASES / name) == before


@pytest.mark.parametrize("name", SOUND)
def test_converts(name, case, cli, tmp_path):
    out = tmp_path / "out"
    cli("to-safetensors", case["input"], out, *case["args"], "--verify")
    if "close_to" in case:
        torch.testing.assert_close(read_folder(out), load_file(case["close_to"]), atol=1e-5, rtol=0)
    elif "logits" in case:
        trained = load_file(case["logits"])
        model = transformers.AutoModelForCausalLM.from_pretrained(
            out, dtype=torch.float32, experts_implementation="eager"
        )
        torch.testing.assert_close(model(trained["ids"]).logits, trained["logits"], atol=1e-4, rtol=0)
    else:
        assert_matches_case(out, name)
    for file in ("config", "adapter_config"):
        assert file not in case or case[file].items() <= read_json(out / f"{file}.json").items()
    if "loads" in case:
        _, info = getattr(transformers, case["loads"]).from_pretrained(out, output_loading_info=True)
        assert not info["missing_keys"] and set(info["unexpected_keys"]) <= set(case.get("optional", ()))


@pytest.mark.parametrize("name", SOUND)
def test_every_command_agrees(name, case, cli, tmp_path):
    source, arguments = case["input"], case["args"]
    cli("to-safetensors", source, tmp_path / "out", *arguments, "--max-shard-size", "3kb")
    cli("inspect", source, *arguments)
    cli("check", source, *arguments)
    if "--key" not in arguments:
        cli("diff", source, tmp_path / "out", *arguments)
    cli("to-torch", source, tmp_path / "out.pt", *arguments)
    loaded, written = torch.load(tmp_path / "out.pt", weights_only=True), read_folder(tmp_path / "out")
    written = {key: tensor for key, tensor in written.items() if key not in case.get("only_published", ())}
    assert_same({key: loaded[key] for key in written}, written)


@pytest.mark.parametrize("name", [name for name, case in ALL.items() if "error" in case])
def test_refuses(name, case, cli, tmp_path):
    command = case.get("command", "to-safetensors")
    said = cli(command, case["input"], *[tmp_path / "out"] * (command != "check"), *case["args"], status=1).text
    for pattern in case["error"]:
        assert re.search(pattern, said, re.IGNORECASE)
    assert not list(tmp_path.iterdir())
    if name.startswith("bad-"):
        cli("check", case["input"], *case["args"], status=1)
        cli("to-torch", case["input"], tmp_path / "out.pt", *case["args"], status=1)


@pytest.mark.parametrize(
    "name", ["dcp-fsdp-tp-2x2", "ranks-verl-fsdp-tp", "bin-cuda3-neox", "flat-fairscale-metaseq-opt"]
)
def test_neither_torch_nor_transformers_is_imported(name, case, tmp_path):
    program = (
        "import sys; from fsdpconv.cli.main import run;"
        f"assert run(['to-safetensors', 'ckpt', {str(tmp_path / 'out')!r}, '--dtype', 'bf16', *{case['args']}]) == 0;"
        f"assert run(['inspect', 'ckpt', *{case['args']}]) == 0;"
        "assert not {'torch', 'transformers'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", program], check=True, capture_output=True)


def test_equal_weights_give_equal_bytes_whatever_the_format_and_threads():
    fsdpconv.convert(CASES / "ranks-verl-fsdp-tp/ckpt", "first", max_shard_size=3000, threads=1)
    fsdpconv.convert("first", "second", max_shard_size=3000, threads=7)
    assert snapshot("first") == snapshot("second")
