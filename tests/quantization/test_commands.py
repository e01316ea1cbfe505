"""The other commands, and the other ways to write, with quantized weights."""

import json
import shutil

import fsspec
import pytest

import fsdpconv
from tests.support.common import FIXTURES, assert_same, read_folder, save_config, save_dcp, snapshot
from tests.support.quantized import (
    gpt_oss,
    in_fp8,
    open_dequantized,
    publish_fp8,
    publish_mxfp4,
    published,
    rounded,
    wide,
)
from tests.support.web import Web

pytestmark = pytest.mark.filterwarnings("ignore")


def test_inspect_names_the_method(cli):
    publish_mxfp4(gpt_oss())
    assert "mxfp4" in cli("inspect", "base").out
    assert json.loads(cli("inspect", "base", "--json").out)["quantization"] == "mxfp4"
    published(wide())
    assert fsdpconv.inspect("plain").quantization is None


def test_diff_tells_what_quantizing_cost():
    plain = published(wide().bfloat16())
    values = rounded(publish_fp8(wide().bfloat16()))
    found = fsdpconv.diff("plain", "base")
    assert not (found.equal or found.only_in_a or found.only_in_b)
    costs = {each.name: each.largest for each in found.tensors if each.different}
    expected = {name: (values[name] - plain[name].float()).abs().max().item() for name in plain if "_proj" in name}
    assert costs == pytest.approx(expected, rel=1e-5)


def test_check_runs_the_values():
    model = wide(vocab_size=512)
    publish_fp8(model)
    for path in (FIXTURES / "example/base-model").glob("tokenizer*"):
        shutil.copy(path, "base")
    fsdpconv.convert("base", "out", dequantize=True, dtype="fp32")
    codes, values = (fsdpconv.check(folder, run=True).run.loss for folder in ("base", "out"))
    assert codes == pytest.approx(values, rel=1e-3)


def test_average_takes_the_values():
    one, two = (publish_fp8(wide(seed=seed), folder=f"run/checkpoint-{seed}") for seed in (1, 2))
    with pytest.raises(fsdpconv.UnsupportedError, match="Add --dequantize"):
        fsdpconv.average("run", "out", last=2)
    mean = {name: (one[name].float() + two[name].float()) / 2 for name in one}
    fsdpconv.average("run", "out", last=2, dequantize=True)
    assert_same(read_folder("out"), rounded(mean))
    fsdpconv.average("run", "again", last=2, quantize="fp8")
    assert_same(read_folder("again"), in_fp8(mean))


def test_each_step_of_a_run():
    models = {step: wide(seed=step) for step in (1, 2)}
    for step, model in models.items():
        save_dcp(model.state_dict(), f"run/step-{step}")
    save_config(model)
    for step in fsdpconv.convert("run", "out", model="base", step="all", quantize="fp8").steps:
        assert_same(read_folder(step.output), in_fp8(models.pop(step.step).state_dict()))
    assert not models


@pytest.mark.parametrize("method", ["fp8", "mxfp4"])
def test_workers_write_what_one_would_though_codes_and_scales_part(method):
    published(wide() if method == "fp8" else gpt_oss())
    options = {"quantize": method, "max_shard_size": 9000}
    fsdpconv.convert("plain", "whole", **options)
    assert [fsdpconv.convert("plain", "out", part=f"{i}/3", **options).complete for i in range(3)] == [
        False,
        False,
        True,
    ]
    assert snapshot("out") == snapshot("whole")
    open_dequantized("out")


def test_shards_of_a_run_without_the_option_are_not_resumed():
    plain = published(wide().bfloat16())
    fsdpconv.convert("plain", "out", part="0/2", max_shard_size=90000)
    fsdpconv.convert("plain", "out", resume=True, quantize="fp8", max_shard_size=90000)
    assert_same(read_folder("out"), in_fp8(plain))


@pytest.mark.parametrize("method", ["fp8", "mxfp4"])
def test_from_a_url_and_to_one(method):
    published(wide() if method == "fp8" else gpt_oss())
    fsdpconv.convert("plain", "packed", quantize=method)
    fsdpconv.convert("packed", "unpacked", dequantize=True)
    with Web() as web:
        for source, like, options in (
            ("plain", "packed", {"quantize": method}),
            ("packed", "unpacked", {"dequantize": True}),
        ):
            fsdpconv.convert(f"{web.url}/{source}/", out := f"memory://{method}/{like}", **options)
            assert fsspec.open(f"{out}/model.safetensors").open().read() == snapshot(like)["model.safetensors"]
