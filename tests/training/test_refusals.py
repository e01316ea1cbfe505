"""Moments are never guessed, and never dropped unasked."""

import collections
import os
from pathlib import Path

import peft
import pytest
import torch
import transformers
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import StateDictType

import fsdpconv
from tests.support.common import CASES, assert_same, edit_json, language_model, on_gloo, save_config, save_dcp
from tests.support.families import FAMILIES
from tests.support.peft_runs import QV, train
from tests.support.quantized import publish_fp8, rounded, wide
from tests.support.training import adam, assert_goes_on, read_dcp, step, trained

pytestmark = pytest.mark.filterwarnings("ignore")


def save(model, optimizer, **more):
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), **more}, "ckpt/last.pt")


def a_layer_apart(model):
    def groups(model):
        rest = [p for name, p in model.named_parameters() if ".1." not in name]
        return [{"params": rest}, {"params": list(model.model.layers[1].parameters())}]

    save(model, trained(model, groups))


def a_frozen_layer(model):
    model.model.layers[0].requires_grad_(False)
    save(model, trained(model))


def another_order(model):
    save(model, trained(model, lambda model: list(model.parameters())[::-1]))


def adafactor(model):
    step(model, optimizer := torch.optim.Adafactor(model.parameters()), 0)
    save(model, optimizer)


def two_optimizers(model):
    save(model, trained(model), optimizer_d=trained(model).state_dict())


def two_files(model):
    torch.save(trained(model).state_dict(), "ckpt/optimizer.pt")
    torch.save(trained(model).state_dict(), "ckpt/adam.pt")
    torch.save(model.state_dict(), "ckpt/model.pt")


def an_average(model):
    save(language_model(seed=1), trained(model), ema=model.state_dict())
    return {"key": "ema"}


def a_second_model(model):
    save(language_model(seed=1), trained(model), reference=model.state_dict())
    return {"key": "reference"}


def beside(weights, optimizer, *others):
    def make(model):
        torch.save(trained(later := language_model(seed=1)).state_dict(), f"ckpt/{optimizer}")
        for name in others:
            torch.save(later.state_dict(), f"ckpt/{name}")
        torch.save(model.state_dict(), f"ckpt/{weights}")
        return {"src": f"ckpt/{weights}"}

    return make


def the_critics(model):
    critic = language_model(seed=1)
    state = {"critic_optimizer": trained(critic).state_dict(), "critic": critic.state_dict()}
    torch.save(state | {"model": model.state_dict()}, "ckpt/last.pt")


def killed_between_the_files(model):
    torch.save({"optimizer": trained(model).state_dict(), "step": 4}, "ckpt/optimizer.pt")
    torch.save({"model": model.state_dict(), "step": 2}, "ckpt/model.pt")


def the_head_first(model):
    ends = [model.lm_head.weight, model.model.embed_tokens.weight]
    rest = [p for name, p in model.named_parameters() if "layers" in name or "norm" in name]
    save(model, trained(model, lambda _: [{"params": ends}, {"params": rest}]))


def an_empty_folder(model):
    os.mkdir("ckpt/optimizer_0")
    torch.save(model.state_dict(), "ckpt/model.pt")


def a_state_in_an_object(model):
    state = trained(model).state_dict()
    state["state"] = collections.UserList(state["state"].values())
    torch.save({"model": model.state_dict(), "optimizer": state}, "ckpt/last.pt")


def a_cut_file(model):
    torch.save(trained(model).state_dict(), "ckpt/optimizer.pt")
    os.truncate("ckpt/optimizer.pt", 9000)
    torch.save(model.state_dict(), "ckpt/model.pt")


def without_bias_correction(model):
    (optimizer := trained(model)).param_groups[0]["bias_correction"] = False
    save(model, optimizer)


def ranks_at_other_steps(model):
    optimizer = trained(model)
    for rank in range(2):
        torch.save(optimizer.state_dict(), f"ckpt/optimizer_rank{rank}.pt")
        step(model, optimizer, 2)
    torch.save(model.state_dict(), "ckpt/model.pt")


def fragments(model):
    def run(rank):
        wrapped = FSDP(model, device_id=torch.device("cpu"), use_orig_params=True)
        optimizer = trained(wrapped, lr=0.0)
        with FSDP.state_dict_type(wrapped, StateDictType.SHARDED_STATE_DICT):
            torch.save({"model": wrapped.state_dict(), "optim": optimizer.state_dict()}, f"ckpt/rank{rank}.pt")

    on_gloo(2, run)


UNSETTLED = [
    (a_layer_apart, "more than one way"),
    (a_frozen_layer, "more than one way"),
    (another_order, "do not fit"),
    (adafactor, "not plain Adam's"),
    (two_optimizers, "several optimizers"),
    (two_files, "There are several"),
    (an_average, "an average"),
    (a_second_model, "under 'reference'"),
    (beside("best.pt", "optimizer.pt", "last.pt"), "other weights"),
    (beside("model_step100.pt", "optimizer.pt", "model_step200.pt"), "other weights"),
    (beside("model_000100.pt", "optim_000200.pt", "model_000200.pt"), "another step or model"),
    (beside("model.pt", "critic_optimizer.pt"), "another step or model"),
    (the_critics, "under 'critic'"),
    (killed_between_the_files, "at step 2"),
    (the_head_first, "look like the embedding's"),
    (an_empty_folder, "is empty"),
    (a_state_in_an_object, "not the state dict of one of torch"),
    (a_cut_file, "truncated"),
    (without_bias_correction, "bias_correction"),
    (ranks_at_other_steps, "differ"),
    (fragments, "do not fit"),
]


@pytest.mark.parametrize(("make", "cause"), UNSETTLED)
def test_what_is_unsettled_is_refused_and_the_weights_can_be_had_alone(make, cause):
    save_config(model := language_model())
    os.mkdir("ckpt")
    options = {"src": "ckpt", "model": "base"} | (make(model) or {})
    with pytest.raises(fsdpconv.Error, match=f"{cause}.*pass --no-optimizer"):
        fsdpconv.to_dcp(out="out", **options)
    assert not Path("out").exists()
    report = fsdpconv.inspect(**options)
    assert report.ok and (make is the_head_first or (not report.optimizer.movable and cause in report.optimizer.detail))
    fsdpconv.to_dcp(out="out", optimizer=False, **options)
    assert_same(read_dcp("out"), {f"model.{name}": tensor for name, tensor in model.state_dict().items()})


@pytest.mark.parametrize(
    "case", ["zero-2-universal", "zero-2-autotp", "deepspeed-pipeline", "megatron-llama-v0.12", "zero-2-trainer"]
)
def test_state_that_is_not_read_or_not_taken_is_not_dropped_unasked(case):
    options = {"model": CASES / case / "model"} if (CASES / case / "model").exists() else {}
    options |= {"for_": "megatron"} if case == "zero-2-trainer" else {}
    with pytest.raises(fsdpconv.Error, match="--no-optimizer"):
        fsdpconv.to_dcp(CASES / case / "ckpt", "out", **options)
    assert fsdpconv.to_dcp(CASES / case / "ckpt", "out", optimizer=False, **options).complete


def test_weights_without_an_optimizer():
    language_model().save_pretrained("ckpt")
    language_model().save_pretrained("ckpt/opt-125m")
    assert fsdpconv.inspect("ckpt/model.safetensors").optimizer is None
    assert "No optimizer's state was found" in " ".join(fsdpconv.to_dcp("ckpt/model.safetensors", "out").notes)


def test_an_optimizers_folder_that_two_saves_have_written_is_refused():
    save_config(model := language_model())
    weights, state = get_state_dict(model, trained(model))
    save_dcp({"model": weights}, "ckpt/pytorch_model_fsdp_0")
    save_dcp({"optimizer": state}, "ckpt/optimizer_0")
    os.utime("ckpt/optimizer_0/.metadata", (1e9, 1e9))
    with pytest.raises(fsdpconv.DamagedError, match="mixed-saves"):
        fsdpconv.to_dcp("ckpt", "out", model="base")


def test_moments_that_have_diverged_are_refused():
    save_config(model := language_model())
    os.mkdir("ckpt")
    (optimizer := trained(model)).state[model.lm_head.weight]["exp_avg_sq"][3, 3] = torch.inf
    save(model, optimizer)
    with pytest.raises(fsdpconv.DamagedError, match=r"lm_head\.weight\.exp_avg_sq"):
        fsdpconv.to_dcp("ckpt", "out", model="base")
    assert not Path("out").exists() and fsdpconv.to_dcp("ckpt", "out", model="base", optimizer=False).complete


def test_experts_that_transformers_4_trained_apart():
    optimizer = trained(model := FAMILIES["mixtral"]())
    model.save_pretrained("ckpt")
    torch.save(optimizer.state_dict(), "ckpt/optimizer.pt")
    edit_json("ckpt/config.json", transformers_version="4.57.6")
    with pytest.raises(fsdpconv.AmbiguousError, match="do not keep their order"):
        fsdpconv.to_dcp("ckpt", "out")


def test_an_adapters_moments_go_only_with_the_adapter():
    save_config(base := language_model())
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=QV, init_lora_weights=False)).eval()
    step(model, optimizer := adam(model, lambda model: [{"params": list(model.parameters())}]), 0, 1)
    os.mkdir("ckpt")
    save(model, optimizer)
    with pytest.raises(fsdpconv.UnsupportedError, match="--lora keep"):
        fsdpconv.to_dcp("ckpt", "out", model="base", lora_alpha=8)
    fsdpconv.to_dcp("ckpt", "out", model="base", lora="keep")
    assert_goes_on(model, optimizer)


def test_an_adapter_alone_must_be_merged():
    merged = train(language_model(), target_modules=QV).merge_and_unload()
    with pytest.raises(fsdpconv.AmbiguousError, match="--lora merge"):
        fsdpconv.to_dcp("saved", "out", model="base")
    fsdpconv.to_dcp("saved", "out", model="base", lora="merge")
    torch.testing.assert_close(read_dcp("out"), {f"model.{name}": t for name, t in merged.state_dict().items()})


def test_codes_must_be_dequantized():
    values = publish_fp8(wide())
    with pytest.raises(fsdpconv.UnsupportedError, match="--dequantize"):
        fsdpconv.to_dcp("base", "out")
    fsdpconv.to_dcp("base", "out", dequantize=True)
    assert_same(read_dcp("out"), {f"model.{name}": tensor for name, tensor in rounded(values).items()})


@pytest.mark.parametrize("target", ["torchtitan", "megatron"])
def test_a_trainer_needs_a_config_a_family_that_it_has_and_a_place_for_each_tensor(target):
    language_model("gpt_neox").save_pretrained("neox")
    with pytest.raises(fsdpconv.UnsupportedError, match="'gpt_neox' cannot"):
        fsdpconv.to_dcp("neox", "out", for_=target)
    save_config(model := language_model())
    torch.save(model.state_dict() | {"v_head.weight": torch.ones(1, 16)}, "ckpt.pt")
    with pytest.raises(fsdpconv.AmbiguousError, match="--model"):
        fsdpconv.to_dcp("ckpt.pt", "out", for_=target)
    with pytest.raises(fsdpconv.UnsupportedError, match=r"no place for v_head\.weight"):
        fsdpconv.to_dcp("ckpt.pt", "out", for_=target, model="base")
    assert fsdpconv.to_dcp("ckpt.pt", "out", for_=target, model="base", exclude="v_head.*").loads
    assert transformers.AutoConfig.from_pretrained("out").model_type == "llama"
