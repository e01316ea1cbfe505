"""A run's settings in each form that YAML allows, against a config that contradicts them."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import fsdpconv
from tests.support.common import FIXTURES, save_dcp


@pytest.fixture
def litgpt():
    shutil.copytree(next((FIXTURES / "trainers").glob("litgpt-*")), "base")
    save_dcp({"model": torch.load("base/saved.pt")["model"]})


@pytest.mark.parametrize(
    "text",
    [
        "rope_base: 3\n",
        "rope_base: 3  # for short texts\r\n",
        "{name: mine, 'rope_base': 3.0}",
        "other: &base 3\nrope_base: *base\n",
        "shared: &shared {rope_base: 3}\n<<: *shared\n",
        "made: !!python/object/apply:os.mkdir [ran]\nrope_base: 3e0\n",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_setting_counts_in_every_form(text, encoding, litgpt):
    Path("ckpt/model_config.yaml").write_bytes(text.encode(encoding))
    with pytest.raises(fsdpconv.DamagedError, match="rope_base=3") as refusal:
        fsdpconv.convert("ckpt", "out", model="base")
    assert refusal.value.code == "settings" and not Path("ran").exists()


def test_another_sections_setting_does_not_count(litgpt):
    Path("ckpt/model_config.yaml").write_text("vision:\n  rope_base: 3\n")
    assert fsdpconv.convert("ckpt", "out", model="base").loads


def test_a_file_that_is_no_yaml_is_refused(litgpt):
    Path("ckpt/model_config.yaml").write_text("rope_base: [3\n")
    with pytest.raises(fsdpconv.DamagedError, match=r"model_config\.yaml is not valid YAML"):
        fsdpconv.convert("ckpt", "out", model="base")


@pytest.mark.parametrize("is_tied", [True, False])
def test_an_absent_head_is_tied_only_if_the_settings_say_so(is_tied):
    shutil.copytree(FIXTURES / "trainers/meta-llama", "base")
    state = torch.load("base/saved.pt")["model"]
    save_dcp({"model": {name: tensor for name, tensor in state.items() if name != "output.weight"}})
    Path("ckpt/params.json").write_text(json.dumps({"model": {"weight_tying": is_tied}}))
    report = fsdpconv.inspect("ckpt", model="base")
    assert (report.loads, report.codes) == ((True, []) if is_tied else (False, ["missing"]))
