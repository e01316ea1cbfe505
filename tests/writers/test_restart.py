"""--resume, and one conversion over many workers."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch

import fsdpconv
from tests.support.common import fork, language_model, read_json, snapshot
from tests.support.peft_runs import QV, train

OPTIONS = {"model": "model", "max_shard_size": "2kb"}
WORDS = ["to-safetensors", "ckpt", "out", "--model", "model", "--max-shard-size", "2kb"]


@pytest.fixture
def whole(copy_case):
    copy_case("dcp-llama-uneven")
    fsdpconv.convert("ckpt", "whole", **OPTIONS)
    return snapshot("whole")


def kill_halfway():
    def die(done, total):
        if done > total / 2:
            os.kill(os.getpid(), signal.SIGKILL)

    fork(lambda: fsdpconv.convert("ckpt", "out", progress=die, **OPTIONS)).join()
    finished = sorted(Path().glob(".out*/*/files/*.safetensors"))
    assert finished and not Path("out").exists()
    return finished


def test_resume_keeps_the_finished_shards(whole):
    written = {path.name: path.stat().st_mtime_ns for path in kill_halfway()}
    assert f"Kept {len(written)} finished" in fsdpconv.convert("ckpt", "out", resume=True, **OPTIONS).notes[0]
    assert snapshot("out") == whole
    assert written == {name: Path("out", name).stat().st_mtime_ns for name in written}


def test_resume_starts_again_if_the_options_changed(whole):
    kill_halfway()
    swapped = {
        "rename": ["gate_proj=x", "up_proj=gate_proj", r"\.x\.=.up_proj."],
        **OPTIONS,
    }  # Equal headers, other values.
    assert "starts again" in fsdpconv.convert("ckpt", "out", resume=True, **swapped).warnings[-1]
    fsdpconv.convert("ckpt", "expected", **swapped)
    assert snapshot("out") == snapshot("expected") != whole


def test_resume_starts_again_if_the_source_was_rewritten_under_its_old_date(whole):
    kill_halfway()
    path, head = Path("ckpt/__0_0.distcp"), fsdpconv.load_state_dict("ckpt")["lm_head.weight"][0].numpy().tobytes()
    before = path.stat()
    path.write_bytes(path.read_bytes().replace(head, bytes(len(head))))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    fsdpconv.convert("ckpt", "out", resume=True, no_crc=True, **OPTIONS)
    fsdpconv.convert("ckpt", "expected", no_crc=True, **OPTIONS)
    assert snapshot("out") == snapshot("expected") != whole


def test_after_a_reboot_kept_shards_are_compared_with_the_source(whole):
    unflushed = kill_halfway()[0]
    unflushed.write_bytes(bytes(unflushed.stat().st_size))
    state = unflushed.parents[1] / "state.json"
    assert read_json(state)["version"] == 1
    state.write_text('{"version": 1, "boot": "an earlier one"}')
    fsdpconv.convert("ckpt", "out", resume=True, **OPTIONS)
    assert snapshot("out") == whole


def test_workers_that_finish_together_commit_once(whole):
    for number in range(25):
        shutil.rmtree("out", ignore_errors=True)
        if number % 2:
            fsdpconv.convert("ckpt", "out", dtype="bf16", model="model")
        options = OPTIONS | {"overwrite": bool(number % 2)}
        workers = [fork(lambda n=n, o=options: fsdpconv.convert("ckpt", "out", part=f"{n}/4", **o)) for n in range(4)]
        for worker in workers:
            worker.join()
        assert [worker.exitcode for worker in workers] == [0] * 4
        assert snapshot("out") == whole and not list(Path().glob(".out*"))


def test_a_worker_with_other_options_is_refused(whole):
    fsdpconv.convert("ckpt", "out", part="0/2", **OPTIONS)
    with pytest.raises(fsdpconv.OutputError, match="same command"):
        fsdpconv.convert("ckpt", "out", part="1/2", dtype="bf16", **OPTIONS)
    fsdpconv.convert("ckpt", "out", part="1/2", **OPTIONS)
    assert snapshot("out") == whole


def test_workers_may_each_have_their_own_copy_of_the_base_model(whole):
    fsdpconv.convert("ckpt", "out", part="0/2", **OPTIONS)
    shutil.copytree("model", "cache-of-another-node", copy_function=shutil.copy)
    fsdpconv.convert("ckpt", "out", part="1/2", **OPTIONS | {"model": "cache-of-another-node"})
    assert snapshot("out") == whole


def test_an_overflow_in_a_kept_shard_is_still_reported():
    torch.save({"a": torch.full((99,), 1e6), "b": torch.ones(99), "c": torch.ones(99)}, "w.pt")

    def interrupt(done, total):
        if done == total:
            raise KeyboardInterrupt

    options = {"dtype": "fp16", "max_shard_size": 200, "resume": True}
    with pytest.raises(KeyboardInterrupt):
        fsdpconv.convert("w.pt", "out", progress=interrupt, **options)
    result = fsdpconv.convert("w.pt", "out", allow="overflow", **options)
    assert "Kept 2" in result.notes[0] and "overflow" in result.warnings[-1]


def test_verify_checks_the_source_even_if_out_is_already_complete():
    torch.save({"w": (weight := torch.rand(8, 8))}, "w.pt")
    Path("w.pt").write_bytes(Path("w.pt").read_bytes().replace(weight.numpy().tobytes(), bytes(weight.nbytes)))
    fsdpconv.convert("w.pt", "out", no_crc=True)
    assert fsdpconv.convert("w.pt", "out", resume=True, fsync=True, no_crc=True).complete
    with pytest.raises(fsdpconv.DamagedError, match="CRC"):
        fsdpconv.convert("w.pt", "out", resume=True, verify=True)


def interrupted(source, out="out", **options):
    def stop(done, total):
        if done == total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fsdpconv.convert(source, out, resume=True, progress=stop, **options)
    assert list(Path().glob(".*partial/*/files/*.safetensors"))


def assert_resumes_as_a_fresh_run(source, **options):
    assert "starts again" in fsdpconv.convert(source, "out", resume=True, **options).warnings[-1]
    fsdpconv.convert(source, "expected", **options)
    assert snapshot("out") == snapshot("expected")


def test_resume_starts_again_if_the_lora_settings_changed(copy_case):
    copy_case("dcp-accelerate-lora-full")
    options = OPTIONS | {"lora_config": "settings.json"}
    Path("settings.json").write_text('{"lora_alpha": 4}')
    interrupted("ckpt", **options)
    Path("settings.json").write_text('{"lora_alpha": 8}')
    assert_resumes_as_a_fresh_run("ckpt", **options)


def test_resume_starts_again_if_the_flat_order_changed():
    torch.save({"flat_param": torch.arange(300.0)}, "flat.pt")

    def write_layout(order):
        tensors = [{"name": name, "shape": [100]} for name in order]
        Path("layout.json").write_text(json.dumps({"version": 1, "tensors": tensors}))

    write_layout("abc")
    interrupted("flat.pt", layout="layout.json", max_shard_size=400)
    write_layout("bac")
    assert_resumes_as_a_fresh_run("flat.pt", layout="layout.json", max_shard_size=400)


def test_resume_starts_again_if_the_base_that_fills_in_changed():
    language_model().save_pretrained("base")
    torch.save({"model.norm.weight": torch.ones(16)}, "w.pt")
    options = {"model": "base", "fill_missing": True, "max_shard_size": "4kb"}
    interrupted("w.pt", **options)
    language_model(seed=1).save_pretrained("base")
    assert_resumes_as_a_fresh_run("w.pt", **options)


def test_a_dry_run_accepts_the_complete_out_that_resume_accepts(whole):
    assert "already holds exactly" in fsdpconv.convert("ckpt", "whole", resume=True, dry_run=True, **OPTIONS).notes[0]
    with pytest.raises(fsdpconv.OutputError, match="already holds files"):
        fsdpconv.convert("ckpt", "whole", resume=True, dry_run=True, dtype="bf16", **OPTIONS)


@pytest.mark.parametrize("stem", ["a-long-name-" * 6, "\N{SNOWMAN}" * 80])
def test_outs_whose_long_names_differ_only_at_the_end_are_independent(stem, whole):
    assert not fsdpconv.convert("ckpt", f"{stem}-1000", part="0/2", **OPTIONS).complete
    assert fsdpconv.convert("ckpt", f"{stem}-2000", dtype="bf16", **OPTIONS).complete
    assert fsdpconv.convert("ckpt", f"{stem}-1000", part="1/2", **OPTIONS).complete
    assert snapshot(f"{stem}-1000") == whole


def test_a_worker_that_is_not_the_last_says_which_parts_are_awaited(whole, cli):
    assert "awaits parts 0, 2-3," in cli(*WORDS, "--part", "1/4").out
    assert json.loads(cli(*WORDS, "--part", "3/4", "--json").out)["awaited_parts"] == [0, 2]


def test_resume_starts_again_if_the_base_of_a_merge_changed():
    train(language_model(), target_modules=QV)
    options = {"model": "base", "lora": "merge", "max_shard_size": "4kb"}
    interrupted("saved", **options)
    language_model(seed=1).save_pretrained("base")
    assert_resumes_as_a_fresh_run("saved", **options)
