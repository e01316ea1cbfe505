"""Tensors that the model has under several names."""

import json
import re
from pathlib import Path

import pytest
import torch

import fsdpconv
from tests.support.common import IDS, assert_same, edit_json, load_strictly, read_folder, read_json, save_dcp
from tests.support.zoo import small_model


def outputs(model):
    inputs = {"decoder_input_ids": IDS} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model.eval()(input_ids=IDS, **inputs).logits


def save_copies(model):
    """As FSDP does, which stores a tied tensor under each name."""
    save_dcp({name: tensor.clone() for name, tensor in model.state_dict().items()})


TIED = ["T5ForConditionalGeneration", "BartForConditionalGeneration", "BertForMaskedLM", "GemmaForCausalLM"]


@pytest.mark.parametrize("name", TIED)
def test_every_equal_alias_is_dropped_and_counted_once(name):
    model = small_model(name)
    model.save_pretrained("base")
    save_copies(model)
    fsdpconv.convert("ckpt", "out", model="base")
    assert_same(read_folder("out"), read_folder("base"))
    assert fsdpconv.inspect("ckpt", model="base").parameters == sum(t.numel() for t in read_folder("base").values())


@pytest.mark.parametrize("name", [*TIED, "SwitchTransformersForConditionalGeneration"])
def test_a_head_that_was_trained_apart_keeps_its_outputs(name):
    model = small_model(name)
    model.save_pretrained("base")
    head = model.get_output_embeddings()
    head.weight = torch.nn.Parameter(head.weight + torch.rand(head.weight.shape))
    save_copies(model)
    assert any("differs" in warning for warning in fsdpconv.convert("ckpt", "out", model="base").warnings)
    torch.testing.assert_close(outputs(load_strictly("out", type(model))), outputs(model))
    assert read_json("out/config.json")["tie_word_embeddings"] is False


def test_t5_as_it_was_first_published_keeps_its_scaling():
    model = small_model("T5ForConditionalGeneration")
    model.save_pretrained("base")
    fields = read_json("base/config.json")
    del fields["scale_decoder_outputs"]
    Path("base/config.json").write_text(json.dumps(fields))
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight + 1)
    save_copies(model)
    fsdpconv.convert("ckpt", "out", model="base")
    torch.testing.assert_close(outputs(load_strictly("out", type(model))), outputs(model))
    # transformers 4 takes the stored head under an untied config, and does not scale before it.
    assert read_json("out/config.json")["tie_word_embeddings"] is False
    torch.testing.assert_close(read_folder("out")["lm_head.weight"], model.lm_head.weight * model.config.d_model**-0.5)


def test_a_tied_tensor_that_was_stored_as_the_head_gets_the_embeddings_name():
    model = small_model("GemmaForCausalLM")
    model.save_pretrained("base")
    save_dcp({name: tensor for name, tensor in model.state_dict().items() if "embed_tokens" not in name})
    fsdpconv.convert("ckpt", "out", model="base")
    assert_same(read_folder("out"), read_folder("base"))


@pytest.mark.parametrize("gone", ["shared|embed_tokens", "lm_head"])
def test_an_untied_t5_needs_both_its_embedding_and_its_head(gone):
    model = small_model("T5ForConditionalGeneration")
    model.save_pretrained("base")
    edit_json("base/config.json", tie_word_embeddings=False)
    save_dcp({name: tensor for name, tensor in model.state_dict().items() if not re.search(gone, name)})
    assert fsdpconv.inspect("ckpt", model="base").codes == ["missing"]
