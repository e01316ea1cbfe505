"""What each command takes from the four stages."""

import pytest
import torch

import fsdpconv
from tests.problems.cases import publish
from tests.support.common import assert_same, language_model, read_folder, save_dcp
from tests.support.peft_runs import QV, SETTINGS, train


def test_diff_compares_what_a_conversion_refuses():
    state = publish(language_model()).state_dict()
    save_dcp({name: tensor for name, tensor in state.items() if name != "model.norm.weight"})
    assert fsdpconv.diff("ckpt", "base", model="base", strict=True).only_in_b == ["model.norm.weight"]


def test_diff_merges_the_side_that_holds_lora():
    trained = train(language_model(), target_modules=QV)
    trained.merge_and_unload().save_pretrained("merged")
    result = fsdpconv.diff("whole", "merged", lora_config=SETTINGS, atol=1e-5, strict=True)
    assert any(note.startswith("LoRA scale") for note in result.notes)
    assert result.equal and not fsdpconv.diff("whole", "base", lora_config=SETTINGS, atol=1e-5).equal


def test_check_reads_the_selected_values_of_what_cannot_be_converted():
    train(language_model(), target_modules=QV)
    state = read_folder("saved")
    for name in (names := sorted(state)[:2]):
        state[name][0, 0] = torch.nan
    save_dcp(state | {"other.weight": torch.full((2, 2), torch.nan)})
    report = fsdpconv.check("ckpt", exclude="other.*")
    assert sorted(report.codes) == ["no-alpha", "non-finite"]
    assert [finding.tensor for finding in report.findings if finding.kind == "non-finite"] == names


def test_an_unknown_alpha_is_asked_for_by_inspect_and_refused_on_opening():
    train(language_model(), target_modules=QV)
    assert fsdpconv.inspect("whole", model="base").command.endswith("--lora-alpha ALPHA")
    with pytest.raises(fsdpconv.AmbiguousError) as refusal:
        fsdpconv.open_checkpoint("whole")
    assert refusal.value.code == "no-alpha"


def test_a_state_dict_keeps_a_tied_head_that_a_folder_drops():
    state = publish(language_model(tie_word_embeddings=True)).state_dict()
    save_dcp({name: tensor.clone() for name, tensor in state.items()})
    assert_same(fsdpconv.load_state_dict("ckpt", model="base"), state)
    assert fsdpconv.convert("ckpt", "out", model="base").tensors == len(state) - 1
    assert fsdpconv.inspect("ckpt", model="base").parameters == sum(t.numel() for t in read_folder("base").values())


def test_lora_keep_says_that_nothing_loads():
    train(language_model(), target_modules=QV)
    assert fsdpconv.convert("whole", "out", model="base", lora="keep").loads is False


def test_inspect_of_all_steps_suggests_converting_all():
    for step in (1, 2):
        save_dcp(publish(language_model()).state_dict(), f"run/step-{step}")
    command = fsdpconv.inspect("run", step="all", model="base").command
    assert command == "fsdpconv to-safetensors run OUT --model base --step all"


def test_a_folder_whose_head_differs_under_a_tied_config_is_not_pushed_as_it_is():
    (model := language_model()).config.tie_word_embeddings = True
    publish(model)
    with pytest.raises(fsdpconv.Error) as refusal:
        fsdpconv.push("base", "me/model", dry_run=True)
    assert refusal.value.code == "unconverted"


def test_check_raises_where_the_patterns_leave_nothing_to_read():
    save_dcp(publish(language_model()).state_dict())
    with pytest.raises(fsdpconv.AmbiguousError, match="leave no tensor"):
        fsdpconv.check("ckpt", include="typo")


def test_an_empty_value_is_no_value():
    """As a job script gives it for a variable that is not set."""
    save_dcp(publish(language_model()).state_dict())
    assert fsdpconv.inspect("ckpt", model="", lora="", names="").command.endswith("OUT --model BASE_MODEL")
