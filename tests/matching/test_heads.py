"""A model that was trained with another head than its base has."""

import pytest
import torch
import transformers

import fsdpconv
from tests.support.common import IDS, load_strictly, read_json, real_warnings, save_dcp
from tests.support.zoo import SQUARE, UNEQUAL, small_model


def train(base, trained, sizes=UNEQUAL, folder="ckpt", **changes):
    small_model(base, sizes).save_pretrained("base")
    model = small_model(trained, sizes, **changes)
    save_dcp(model.state_dict(), folder)
    return model


def opened():
    return load_strictly("out", getattr(transformers, read_json("out/config.json")["architectures"][0]))


@pytest.mark.parametrize(
    ("base", "trained", "changes"),
    [
        ("LlamaForCausalLM", "LlamaForSequenceClassification", {"num_labels": 1}),
        ("LlamaForCausalLM", "LlamaForSequenceClassification", {"num_labels": 32}),
        ("LlamaForCausalLM", "LlamaForQuestionAnswering", {}),
        ("LlamaForCausalLM", "LlamaModel", {}),
        ("Qwen3MoeForCausalLM", "Qwen3MoeForTokenClassification", {"num_labels": 1}),
        ("BertForMaskedLM", "BertForSequenceClassification", {"num_labels": 5}),
        ("BertForMaskedLM", "BertForTokenClassification", {"num_labels": 9}),
        ("BertForMaskedLM", "BertModel", {}),
        ("DistilBertForMaskedLM", "DistilBertForTokenClassification", {"num_labels": 3}),
        ("RobertaModel", "RobertaForSequenceClassification", {"num_labels": 3}),
        ("T5ForConditionalGeneration", "T5EncoderModel", {}),
    ],
)
@pytest.mark.parametrize("sizes", [UNEQUAL, SQUARE], ids=["unequal", "square"])
def test_the_config_becomes_that_of_the_trained_class(base, trained, changes, sizes):
    model = train(base, trained, sizes, **changes)
    result = fsdpconv.convert("ckpt", "out", model="base")
    assert not real_warnings(result) and result.verdict.startswith(f"{trained} opens this, with every")
    with torch.no_grad():
        torch.testing.assert_close(opened()(input_ids=IDS)[0], model(input_ids=IDS)[0])


def test_a_classifier_with_new_labels_keeps_its_class():
    train("ViTForImageClassification", "ViTForImageClassification", num_labels=7)
    assert not fsdpconv.convert("ckpt", "out", model="base").warnings  # It needs no tokenizer.
    assert opened().config.num_labels == 7


def test_two_classes_with_the_same_tensors_need_a_choice_whatever_the_path_says(cli):
    model = train("BertForMaskedLM", "BertForMultipleChoice", folder="critic")
    said = cli("to-safetensors", "critic", "out", "--model", "base", status=1).err
    assert (
        "BertForMultipleChoice" in said and """--set-config 'architectures=["BertForSequenceClassification"]'""" in said
    )
    fsdpconv.convert("critic", "out", model="base", set_config={"architectures": ["BertForMultipleChoice"]})
    with torch.no_grad():
        assert torch.equal(opened()(input_ids=IDS[None]).logits, model(input_ids=IDS[None]).logits)


def test_a_causal_model_without_its_head_is_not_taken_for_a_bare_one():
    model = small_model("LlamaForCausalLM")
    model.save_pretrained("base")
    save_dcp({name: tensor for name, tensor in model.state_dict().items() if name != "lm_head.weight"})
    assert "lm_head.weight" in real_warnings(fsdpconv.convert("ckpt", "out", model="base", allow="missing"))[0]
    assert read_json("out/config.json")["architectures"] == ["LlamaForCausalLM"]


def test_fill_missing_brings_the_frozen_body_but_not_the_old_head():
    base = small_model("LlamaForCausalLM")
    base.save_pretrained("base")
    save_dcp({"score.weight": (score := torch.rand(1, 32))})
    assert not real_warnings(fsdpconv.convert("ckpt", "out", model="base", fill_missing=True))
    reward = opened()
    assert torch.equal(reward.score.weight, score) and torch.equal(reward.model.norm.weight, base.model.norm.weight)
