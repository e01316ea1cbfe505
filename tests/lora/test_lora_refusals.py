"""Adapters that PEFT would load without an error, and run otherwise than they were trained."""

import re
import shutil

import peft
import pytest
import torch
import transformers

import fsdpconv
from tests.advice.scenario import adapts_as, computes_as
from tests.problems.cases import encoder, tokenizer
from tests.support import zoo
from tests.support.common import edit_json, language_model, read_folder, save_dcp
from tests.support.families import FAMILIES
from tests.support.peft_runs import QV, SETTINGS, shake, train

pytestmark = pytest.mark.filterwarnings("ignore")


def refusal(source, **options):
    options = {"model": "base", "lora_config": SETTINGS} | options
    with pytest.raises(fsdpconv.Error) as refused:
        fsdpconv.convert(source, "out", **options)
    assert fsdpconv.inspect(source, **options).codes[:1] == [refused.value.code]
    return refused.value.code


@pytest.mark.parametrize("route", ["merge", "adapter"])
@pytest.mark.parametrize(
    ("settings", "lost"),
    [
        ({}, r"layers\.1\."),
        ({"target_modules": r".*\.[qv]_proj"}, "v_proj"),
        ({"modules_to_save": ["lm_head"]}, "lm_head"),
        ({"use_dora": True}, "magnitude"),
        ({"trainable_token_indices": [5, 9]}, "trainable_tokens"),
        ({"bias": "all"}, "bias"),
    ],
)
def test_an_adapter_that_lacks_what_its_config_declares(settings, lost, route):
    train(language_model(attention_bias=True), **{"target_modules": QV} | settings)
    save_dcp({name: tensor for name, tensor in read_folder("saved").items() if not re.search(lost, name)})
    assert refusal("ckpt", lora=route) == "missing"


@pytest.mark.parametrize("settings", [{"layers_to_transform": [1]}, {"exclude_modules": r".*\.0\..*"}], ids=str)
def test_layers_that_the_config_spares_are_no_loss(settings):
    trained = train(language_model(), target_modules=QV, **settings)
    fsdpconv.convert("saved", "out", model="base")
    adapts_as(trained)()


@pytest.mark.parametrize("change", [{"target_modules": ["q_proj"]}, {"use_dora": False}], ids=str)
def test_a_config_that_gives_tensors_no_place(change):
    trained = train(language_model(), target_modules=QV, use_dora=True)
    edit_json(other := shutil.copy(SETTINGS, "other.json"), **change)
    assert refusal("alone", lora_config=other) == "unexpected"
    fsdpconv.convert("alone", "out", model="base", lora_config=SETTINGS)
    adapts_as(trained)()


@pytest.mark.parametrize(
    "change",
    [
        {"num_hidden_layers": 3},
        {"num_hidden_layers": 1},
        {"mlp_bias": True},
        {"rms_norm_eps": 0.1},
        {"rope_parameters": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e4}},
    ],
    ids=str,
)
def test_an_adapter_of_a_model_that_differs_from_the_base_needs_a_merge(change):
    (base := language_model()).save_pretrained("base")
    model = language_model(**change)
    model.load_state_dict(base.state_dict(), strict=False)
    trained = shake(peft.get_peft_model(model, peft.LoraConfig(r=3, target_modules=QV, layers_to_transform=[0])))
    trained.save_pretrained("saved")
    save_dcp(trained.state_dict())
    model.config.save_pretrained("ckpt")
    assert refusal("ckpt", lora="adapter") == "adapter-base"
    fsdpconv.convert("ckpt", "out", model="base", lora="merge", lora_config=SETTINGS)
    type(model).from_pretrained("out").save_pretrained("out")  # The run's config named no class.
    computes_as(trained)()


def test_a_pooler_that_is_in_neither_the_adapter_nor_the_base():
    def classifier(_):
        return transformers.AutoModelForSequenceClassification.from_pretrained("base")

    train(encoder("BertForMaskedLM"), classifier, target_modules=["query"], task_type="SEQ_CLS")
    assert refusal("alone") == "missing"


def test_tokens_whose_rows_were_not_saved():
    train(language_model(), target_modules=QV)
    tokenizer().save_pretrained("base")
    tokenizer(39).save_pretrained("alone")
    assert {refusal("alone", lora=route) for route in ("merge", "adapter")} == {"vocabulary"}


def test_later_experts_that_were_trained_by_hand_stay_in_the_adapter():
    trained = train(FAMILIES["mixtral"](), target_modules=QV)
    with torch.no_grad():
        trained.get_base_model().model.layers[0].mlp.experts.gate_up_proj[-1] += 0.3
    save_dcp(trained.state_dict())
    result = fsdpconv.convert("ckpt", "out", model="base", lora="adapter", lora_config=SETTINGS)
    assert any("gate_up_proj" in note for note in result.notes)
    adapts_as(trained)()


def test_an_adapter_of_the_embedding_and_head_alone_is_not_taken_for_a_whole_model():
    trained = train(zoo.small_model("T5GemmaForConditionalGeneration"), target_modules=["embed_tokens", "out_proj"])
    fsdpconv.convert("saved", "out", model="base", lora="merge")
    expected = trained.get_base_model().lm_head.out_proj
    torch.testing.assert_close(
        read_folder("out")["lm_head.out_proj.weight"], expected.weight + expected.get_delta_weight("default")
    )


def test_an_exclusion_of_something_else_does_not_excuse_lost_tokens():
    train(language_model(), target_modules=QV, trainable_token_indices=[5, 9])
    kept = {name: tensor for name, tensor in read_folder("saved").items() if "trainable_tokens" not in name}
    save_dcp(kept | {"v_head.weight": torch.ones(1, 16)})
    assert refusal("ckpt", lora="merge", exclude="v_head.*") == "missing"
