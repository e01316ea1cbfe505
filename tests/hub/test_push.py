"""The real client against a stand-in Hub."""

import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

import fsdpconv
from fsdpconv.parallel import in_background, result_of
from tests.support.common import CASES, FIXTURES, edit_json, language_model, read_json, snapshot
from tests.support.hub import TOKEN, Hub

SOURCE = {"src": FIXTURES / "example/checkpoint-100", "model": FIXTURES / "example/base-model"}
# The client reads its endpoint on import, so each push is a process. Its waits between retries are skipped.
PROGRAM = """import os, pathlib, signal, time; time.sleep = lambda seconds: None
signal.signal(signal.SIGINT, signal.default_int_handler); signal.signal(signal.SIGHUP, signal.SIG_DFL)
pathlib.Path("pid").write_text(str(os.getpid()))
from fsdpconv.cli.main import main; main()"""


@pytest.fixture
def hub():
    fsdpconv.convert(out="out", max_shard_size=6000, **SOURCE)
    with Hub() as server:
        yield server
        server.shutdown()


def push(hub, *options, folder="out", status=0, **environment):
    clean = {name: value for name, value in os.environ.items() if not name.upper().startswith(("HF_", "HUGGING"))}
    clean |= {
        "HF_ENDPOINT": hub.url,
        "HF_HOME": "home",
        "HF_HUB_DISABLE_XET": "1",
        "HF_TOKEN": TOKEN,
        "NO_PROXY": "127.0.0.1",
        "TMPDIR": os.getcwd(),
    }
    command = [
        os.environ.get("FSDPCONV_PUSH_PYTHON", sys.executable),
        "-c",
        PROGRAM,
        "push",
        folder,
        "me/model",
        *options,
    ]
    done = subprocess.run(command, env=clean | environment, capture_output=True, text=True, timeout=120)
    said = done.stdout + done.stderr
    assert done.returncode == status and "Traceback" not in said and TOKEN not in said and "\x1b" not in said, said
    return said


def is_private(hub):
    return hub.created.get("private", hub.created.get("visibility") == "private")


def test_only_the_models_files_arrive_in_a_private_repository_with_a_card(hub):
    model = snapshot("out")
    Path("out/.fsdpconv-partial").mkdir()
    for name in ("optimizer.pt", "trainer_state.json", "secrets.env", ".fsdpconv-partial/model.safetensors"):
        Path("out", name).write_text("not for the public")
    assert push(hub, "--message", "Step 100").splitlines()[-1] == f"{hub.url}/me/model"
    assert hub.branches["main"].pop("README.md").startswith(b"---")
    assert hub.branches["main"] == model and is_private(hub) and hub.messages == ["Step 100"]


def test_a_later_push_removes_stale_weights_and_keeps_the_rest(hub):
    kept = {"README.md": b"mine", "results.csv": b"1"}
    hub.branches["main"] |= kept | {"model.safetensors": b"old", "model-00009-of-00009.safetensors": b"old"}
    push(hub, "--public")
    assert hub.branches["main"] == snapshot("out") | kept and not is_private(hub)


@pytest.mark.parametrize(
    ("options", "branch", "url"),
    [(["--revision", "step-100"], "step-100", "tree/step-100"), (["--create-pr"], "refs/pr/1", "discussions/1")],
)
def test_branches_and_pull_requests_leave_main_alone(options, branch, url, hub):
    Path("out/README.md").write_text("# Mine\n")
    assert push(hub, *options).rstrip().endswith(url)
    assert hub.branches == {"main": {}, branch: snapshot("out")}


def test_a_second_run_sends_only_what_is_missing(hub):
    shards = sorted(
        hashlib.sha256(data).hexdigest() for name, data in snapshot("out").items() if name.endswith("safetensors")
    )
    hub.failure = lambda method, path: 500 if path.endswith(shards[-1]) else None
    assert "server error" in push(hub, status=1)
    assert hub.uploads and hub.branches["main"] == {}
    hub.failure = lambda method, path: None
    push(hub)
    assert sorted(hub.uploads) == shards and snapshot("out").items() <= hub.branches["main"].items()


@pytest.mark.parametrize(
    ("code", "words"), [(401, "did not accept"), (403, "no permission"), (429, "rate limit"), (503, "server error")]
)
def test_each_refusal_of_the_server_is_explained(code, words, hub):
    hub.failure = lambda method, path: code if "/commit/" in path else None
    assert words in push(hub, status=1)


@pytest.mark.parametrize("route", ["/xet-write-token/", "/cas/"])
@pytest.mark.parametrize(("code", "words"), [(403, "no permission"), (429, "rate limit was reached")])
def test_a_refusal_on_the_xet_path_is_explained_like_any_other(route, code, words, hub):
    hub.failure = lambda method, path: code if route in path else None
    xet = {"CLIENT_RETRY_MAX_ATTEMPTS": "0", "TELEMETRY_ENABLED": "false", "DATA_DEFAULT_CAS_ENDPOINT": hub.url}
    said = push(hub, status=1, HF_HUB_DISABLE_XET="0", **{f"HF_XET_{name}": value for name, value in xet.items()})
    assert words in said and ("Waiting" in said) == (code == 429)


def test_a_card_that_the_hub_rejects_is_refused_before_anything_is_sent(hub):
    Path("out/README.md").write_text("---\nlicense: no-such-licence\n---\n")
    hub.failure = lambda method, path: 400 if path.endswith("validate-yaml") else None
    assert "README.md" in push(hub, status=1)
    assert hub.created is None and not hub.uploads


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
@pytest.mark.parametrize("is_converted", [True, False])
def test_a_signal_ends_a_push_while_a_shard_is_on_its_way(number, is_converted, hub):
    has_ended, gave_up, first = threading.Event(), [], threading.Lock()

    def stall(method, path):
        if method == "PUT":
            if first.acquire(blocking=False):  # Shards go up side by side.
                os.kill(int(Path("pid").read_text()), number)
            gave_up.append(not has_ended.wait(60))

    hub.failure = stall
    push(
        hub, *(() if is_converted else CHECKPOINT), folder="out" if is_converted else SOURCE["src"], status=128 + number
    )
    has_ended.set()
    assert not any(gave_up) and hub.branches["main"] == {} and not list(Path().glob("fsdpconv-push-*"))


def test_json_as_windows_saves_it_arrives_as_loaders_read_it(hub):
    clean = snapshot("out")
    for path in Path("out").glob("*.json"):
        path.write_text(path.read_text(), encoding="utf-16")
    push(hub)
    assert clean.items() <= hub.branches["main"].items()


def test_no_token_and_no_network_are_explained(hub):
    assert "HF_TOKEN" in push(hub, status=1, HF_TOKEN="")
    with Hub() as gone:
        gone.shutdown()
    assert "Could not reach" in push(gone, status=1)


def test_a_dry_run_needs_no_token_and_sends_nothing(hub):
    assert "tokenizer.json" in push(hub, "--dry-run", HF_TOKEN="")
    assert hub.created is None


def test_a_folder_that_is_not_whole_is_refused_before_any_request(hub):
    first, second, *_ = sorted(Path("out").glob("*.safetensors"))
    shutil.copy(first, "out/model.safetensors")
    assert "stale" in push(hub, status=1)
    os.remove("out/model.safetensors")
    homes = read_json("out/model.safetensors.index.json")["weight_map"]
    edit_json("out/model.safetensors.index.json", weight_map=homes | {"model.embed_tokens.weight": second.name})
    assert "disagree" in push(hub, status=1)
    second.unlink()
    assert second.name in push(hub, status=1)
    assert hub.created is None


CHECKPOINT = ("--model", str(SOURCE["model"]), "--max-shard-size", "6000")


def test_a_checkpoint_goes_up_with_two_shards_on_disk_and_survives_a_kill(hub):
    on_disk = []

    def watch(method, path):
        if method == "PUT":
            time.sleep(0.2)  # So that the next shard is written meanwhile.
            on_disk.append(len(list(Path().glob("fsdpconv-push-*/*.safetensors"))))
            if len(on_disk) == 3:
                os.kill(int(Path("pid").read_text()), 9)

    hub.failure = watch
    push(hub, *CHECKPOINT, folder=SOURCE["src"], status=-9)
    assert hub.branches["main"] == {} and hub.uploads
    assert "LlamaForCausalLM opens this" in push(hub, *CHECKPOINT, folder=SOURCE["src"])
    del hub.branches["main"]["README.md"]
    assert hub.branches["main"] == snapshot("out") and len(hub.messages) == 1
    assert len(set(hub.uploads)) == len(hub.uploads) > 2 == max(on_disk) and not list(Path().glob("fsdpconv-push-*"))


def test_an_older_models_settings_do_not_stay_in_force(hub):
    Path("out/generation_config.json").unlink(missing_ok=True)
    stale = ["chat_template.jinja", "generation_config.json", "merges.txt"]
    hub.branches["main"] |= dict.fromkeys(stale, b"old") | {"README.md": b""}
    said = push(hub)
    assert hub.branches["main"] == snapshot("out") | {"README.md": b""} and all(name in said for name in stale)


def test_an_adapter_leaves_a_whole_model_in_place(hub):
    hub.branches["main"] |= snapshot("out")
    adapter = CASES / "dcp-trainer-lora-adapter/ckpt/checkpoint-1"
    for options in ([], ["--revision", "lora"]):  # A new branch starts with what main holds.
        assert "whole model" in push(hub, "--lora-alpha", "8", *options, folder=adapter, status=1)
    push(hub, "--lora-alpha", "8", "--allow", "older-model", folder=adapter)
    assert {"adapter_model.safetensors", *snapshot("out")} <= hub.branches["main"].keys()


@pytest.mark.parametrize("source", [["out"], [SOURCE["src"], *CHECKPOINT]])
def test_weights_that_the_repository_ignores_are_refused(source, hub):
    hub.branches["main"] |= (before := {".gitignore": b"*.safetensors", "model.safetensors": b"old"})
    assert ".gitignore" in push(hub, *source[1:], folder=source[0], status=1)
    assert hub.branches["main"] == before


def test_a_commit_is_tried_again(hub):
    codes = [504, 429]
    hub.failure = lambda method, path: codes.pop() if "/commit/" in path and codes else None
    push(hub)
    assert not codes and snapshot("out").items() <= hub.branches["main"].items()


@pytest.mark.parametrize(
    ("limit", "value", "sizes"),
    [
        ("writers.sinks.hub.upload._MOST_FILES", 6, ("1kB", "1MB")),
        ("writers.sinks.hub.upload._LARGEST_FILE", 9000, ("1MB", "4kB")),
        ("limits.JSON_BYTES", 1500, ("1MB", "4kB")),
    ],
)
def test_limits_that_another_shard_size_meets(limit, value, sizes, monkeypatch):
    monkeypatch.setattr(f"fsdpconv.{limit}", value)
    with pytest.raises(fsdpconv.Error, match="Raise --max" if sizes[0] == "1kB" else "Lower --max"):
        fsdpconv.push(SOURCE["src"], "me/model", dry_run=True, max_shard_size=sizes[0])
    assert fsdpconv.push(SOURCE["src"], "me/model", dry_run=True, max_shard_size=sizes[1]).files


def test_a_wait_for_the_hub_heeds_a_signal_that_another_thread_has_received(request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    has_ended = threading.Event()

    def stall():
        time.sleep(0.1)  # Until the main thread waits.
        signal.pthread_kill(threading.get_ident(), signal.SIGINT)
        return has_ended.wait(60)

    upload = in_background(stall)
    with pytest.raises(KeyboardInterrupt):
        result_of(upload)
    has_ended.set()
    assert upload.result()


def test_a_folder_that_5_has_saved_arrives_as_4_reads_it_too_and_replaces_mistrals_files(hub):
    language_model(rope_parameters={"rope_type": "default", "rope_theta": 50.0}).save_pretrained("saved")
    before = snapshot("saved")
    hub.branches["main"] |= {"consolidated.safetensors": b"older", "params.json": b"{}"}
    assert "config.json" in push(hub, folder="saved")
    assert json.loads(hub.branches["main"]["config.json"])["rope_theta"] == 50.0 and snapshot("saved") == before
    assert hub.branches["main"].keys() == {*before, "README.md"}


def test_a_folder_is_quantized_on_its_way(hub):
    push(hub, "--quantize", "fp8", "--max-shard-size", "6000")
    fsdpconv.convert("out", "local", quantize="fp8", max_shard_size=6000)
    del hub.branches["main"]["README.md"]
    assert hub.branches["main"] == snapshot("local")
