import dataclasses
import json
import os
import pty
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fsdpconv
from fsdpconv.cli import commands
from fsdpconv.cli.main import run
from fsdpconv.options import Options, parse_options
from fsdpconv.tensors import kernels
from fsdpconv.text import parse_size
from tests.support.common import CASES, COMMAND, language_model, read_folder, save_config, save_dcp

SOURCE = CASES / "dcp-llama-uneven/ckpt"


@pytest.mark.parametrize(
    ("text", "size"),
    [("5GB", 5 * 10**9), ("5gb", 5 * 10**9), ("500 MiB", 500 * 2**20), ("2G", 2 * 10**9), ("1.5kb", 1500), ("77", 77)],
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("spelling", ["bf16", "bfloat16", "torch.bfloat16", "BF16"])
def test_dtype_spellings(spelling, cli):
    cli("to-safetensors", SOURCE, "out", "--dtype", spelling)
    assert {tensor.dtype for tensor in read_folder("out").values()} == {torch.bfloat16}


@pytest.mark.parametrize(
    "words",
    [
        "--dtype int8",
        "--max-shard-size big",
        "--max-shard-size 0",
        "--names mine",
        "--rename (=x",
        "--rename x",
        "--part 3/3",
        "--threads 0",
        "--threads many",
        "--fill-missing",
        "--no-such-option",
    ],
)
def test_wrong_usage_exits_2(words, cli):
    assert words.split()[0] in cli("to-safetensors", SOURCE, "out", *words.split(), status=2).err
    error = json.loads(cli("to-safetensors", SOURCE, "out", *words.split(), "--json", status=2).out)["error"]
    assert error["type"] == "UsageError" and words.split()[0] in error["message"]
    assert not os.listdir()


def test_every_reading_option_is_a_typed_keyword_and_comes_back_from_its_words(monkeypatch):
    assert [field.name for field in dataclasses.fields(Options)] == sorted(
        fsdpconv.ReadOptions.__annotations__, key=list(vars(Options())).index
    )
    given = {"model": "a b", "include": ["x", "y"], "lora_alpha": 2.5, "dtype": "bf16", "strict": True, "step": 0}
    received = []
    command = commands.load("inspect")._replace(run=lambda src, **reading: received.append(reading) or 0)
    monkeypatch.setattr(commands, "load", lambda _: command)
    assert run(["inspect", "ckpt", *parse_options(given).as_words()]) == 0
    assert [parse_options(each) for each in received] == [parse_options(given)]


def test_help_lists_the_commands_where_python_strips_docstrings():
    done = subprocess.run([sys.executable, "-OO", "-m", "fsdpconv", "--help"], capture_output=True, text=True)
    assert done.returncode == 0 and all(name in done.stdout for name in commands.NAMES)


def test_json_is_alone_on_stdout_and_a_dry_run_plans_the_same(cli):
    plan = json.loads(cli("to-safetensors", SOURCE, "out", "--json", "--dry-run", "--max-shard-size", "3kb").out)
    assert not os.listdir()
    done = cli("to-safetensors", SOURCE, "out", "--json", "--max-shard-size", "3kb")
    assert "warning" in done.err and json.loads(done.out)["files"] == plan["files"]
    assert {file["name"]: file["bytes"] for file in plan["files"]} == {
        p.name: p.stat().st_size for p in Path("out").iterdir()
    }
    assert json.loads(cli("inspect", "nowhere", "--json", status=1).out)["error"]["type"] == "SourceError"


def test_inspect_folds_layers_and_its_command_converts(cli):
    said = cli("inspect", SOURCE, "--model", SOURCE.parent / "model").out
    assert "model.layers.{0-1}.mlp.up_proj.weight" in said and "3 ranks" in said and "Not checked" in said
    assert "model.layers.1.mlp.up_proj.weight" in cli("inspect", SOURCE, "--tensors").out
    cli(*said.splitlines()[-1].split()[1:])
    assert Path("OUT/config.json").exists()


def on_terminal(*arguments, **environment):
    leader, follower = pty.openpty()
    variables = {key: value for key, value in os.environ.items() if key != "NO_COLOR"} | {
        "TERM": "xterm",
        "COLUMNS": "80",
    }
    with subprocess.Popen(
        [*COMMAND, *map(str, arguments)], stdout=follower, stderr=follower, env=variables | environment
    ):
        os.close(follower)
        said = b""
        with open(leader, "rb", buffering=0) as screen, pytest.raises(OSError):  # Linux ends a terminal with EIO.
            while True:
                said += screen.read(4096)
    return said.decode()


def test_a_terminal_gets_a_progress_bar_unless_no_color_is_set():
    assert re.search(r"Writing.*kB.*/s|Writing.*kB.*\?", on_terminal("to-safetensors", SOURCE, "out"))
    said = on_terminal("to-safetensors", SOURCE, "plain", NO_COLOR="1")
    assert "Wrote 21 tensors" in said and "\x1b" not in said


def test_names_and_paths_stay_text(cli):
    name = "[bold red]x[/]\x1b]0;title\x07\x9b2J\nerror: fake"
    torch.save({name: torch.tensor([[torch.nan]])}, "\x1b[2J[red].pt")
    torch.save({"other": torch.ones(1)}, "b.pt")
    for words, status in ((["inspect"], 0), (["check"], 1), (["diff", "b.pt"], 1)):
        said = cli(*words, "\x1b[2J[red].pt", status=status).text
        assert "[bold red]x[/]\\x1b]0;title" in said and not re.search("[\x1b\x07\x9b]|^error", said, re.M)
    assert "\x1b]0" not in on_terminal("inspect", "\x1b[2J[red].pt")


def test_a_closed_pipe_is_quiet():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*COMMAND, "inspect", SOURCE, "--tensors"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert done.stderr == b""


def test_a_missing_extra_gives_the_install_command(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "zstandard", None)
    assert "pip install '.[zstd]'" in cli("to-safetensors", CASES / "dcp-zstd/ckpt", "out", status=1).err


def test_version_help_and_completion(cli):
    assert cli("--version").out.splitlines() == [f"fsdpconv {fsdpconv.__version__}", kernels.in_use()]
    for words in ([], *([name] for name in commands.NAMES)):
        assert "Example" in cli(*words, "--help").out
    environment = os.environ | {"HOME": os.getcwd(), "SHELL": "/bin/bash"}
    environment["PATH"] = f"{Path(sys.executable).parent}:{environment['PATH']}"
    for _ in range(2):
        subprocess.run([*COMMAND, "--install-completion"], env=environment, check=True)
    assert Path(".bashrc").read_text().count("source") == 1
    typed = "COMP_WORDS=(fsdpconv to-safetensors --max); COMP_CWORD=2"
    shell = ["bash", "-c", f"source .bashrc; {typed}; _fsdpconv_completion fsdpconv; echo $COMPREPLY"]
    assert subprocess.check_output(shell, env=environment, text=True).split() == ["--max-shard-size"]


def test_dtype_shares_count_the_buffers_beside_flat_parameters(cli):
    assert "(float32 100%, int64 0%)" in cli("inspect", CASES / "bad-111-no-layout/ckpt").out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("to-safetensors ckpt --dtype bf16", "OUT is missing"),
        ("push", "SRC and REPO_ID are missing"),
        ("convert a b", "`fsdpconv to-safetensors`"),
        ("inspcet a", "`fsdpconv inspect`"),
    ],
)
def test_a_slip_is_named_in_the_users_words(words, message, cli):
    assert message in cli(*words.split(), status=2).err


@pytest.mark.parametrize("name", commands.NAMES)
def test_the_help_has_every_option_with_the_usual_ones_first(name, cli):
    text = cli(name, "--help").out
    assert all(each.flag in text for each in commands.load(name).parameters if not each.positional)
    assert text.index("Usual options:") < text.index("--model DIR") < text.index("LoRA:") < text.index("--json")
    assert not set("{<") & set(text)


def test_other_names_are_not_called_damage(cli):
    save_config(model := language_model())
    save_dcp({name.replace("mlp", "ffn"): tensor for name, tensor in model.state_dict().items()})
    said = cli("check", "ckpt", "--model", "base", status=1).out
    assert "Does not match the model" in said and "amage" not in said


def test_a_second_signal_does_not_cut_the_cleaning_up_short():
    program = """
import signal
import fsdpconv.cli.main as cli

def work(arguments):
    try:
        signal.raise_signal(signal.SIGHUP)
    finally:
        signal.raise_signal(signal.SIGTERM)
        print("cleaned up")

signal.signal(signal.SIGHUP, signal.SIG_DFL)
cli.run_app = work
cli.main()
"""
    done = subprocess.run([sys.executable, "-c", program, "inspect"], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (129, "cleaned up\n", "")
