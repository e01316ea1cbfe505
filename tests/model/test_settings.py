"""What --set-config and the run's own files say takes effect in the model that is loaded."""

import shutil
from pathlib import Path

import pytest
import torch
import transformers

import fsdpconv
from tests.advice.scenario import computes_as
from tests.problems.cases import publish, tokenizer
from tests.support import zoo
from tests.support.common import language_model, load_strictly, logits, save_config, save_dcp


@pytest.mark.parametrize(
    ("setting", "rope"),
    [
        ({"rope_theta": 5.0}, {"rope_type": "default", "rope_theta": 5.0}),
        ({"rope_scaling": {"rope_type": "linear", "factor": 4.0}}, {"rope_type": "linear", "factor": 4.0}),
    ],
)
def test_rope_can_be_set_in_the_words_of_transformers_4(setting, rope):
    publish(language_model(rope_parameters={"rope_type": "default", "rope_theta": 100.0}))
    trained = language_model(rope_parameters={"rope_theta": 100.0} | rope)
    save_dcp(trained.state_dict())
    fsdpconv.convert("ckpt", "out", model="base", set_config=setting)
    computes_as(trained)()


def test_a_field_of_the_language_model_reaches_its_section():
    save_config(model := zoo.small_model("LlavaForConditionalGeneration"))
    save_dcp(model.state_dict())
    fsdpconv.convert("ckpt", "out", model="base", set_config={"rms_norm_eps": 0.1})
    assert transformers.AutoConfig.from_pretrained("out").text_config.rms_norm_eps == 0.1


@pytest.mark.parametrize("by", ["option", "tokenizer"])
def test_generation_stops_at_the_trained_end_token(by):
    save_dcp(publish(language_model()).state_dict())
    if by == "tokenizer":
        tokenizer(eos_token="w7").save_pretrained("ckpt")
    fsdpconv.convert("ckpt", "out", model="base", set_config={"eos_token_id": 7} if by == "option" else {})
    assert load_strictly("out").generation_config.eos_token_id == [7, 2]


def test_a_step_that_is_named_by_its_path_takes_the_runs_config():
    publish(language_model())
    save_config(trained := language_model(rms_norm_eps=0.1), "run")
    save_dcp(trained.state_dict(), "run/checkpoint-10/pytorch_model_fsdp_0")
    fsdpconv.convert("run/checkpoint-10", "out", model="base")
    assert torch.equal(logits(load_strictly("out")), logits(trained))


def test_pruned_layers_are_not_filled_in():
    publish(language_model(num_hidden_layers=4))
    save_dcp((pruned := language_model()).state_dict())
    save_config(pruned, "ckpt")
    fsdpconv.convert("ckpt", "out", model="base", fill_missing=True)
    computes_as(pruned)()


def test_a_lone_vocabulary_gets_the_bases_special_tokens():
    save_dcp(publish(language_model()).state_dict())
    shutil.copy("base/tokenizer.json", "ckpt")
    fsdpconv.convert("ckpt", "out", model="base")
    assert transformers.AutoTokenizer.from_pretrained("out").eos_token == "w2"


def test_half_of_a_vocabulary_gives_way_to_the_bases_whole_one():
    save_dcp(publish(language_model()).state_dict())
    Path("ckpt/vocab.json").write_text('{"w0": 0}')
    Path("ckpt/tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    fsdpconv.convert("ckpt", "out", model="base")
    assert Path("out/tokenizer.json").read_bytes() == Path("base/tokenizer.json").read_bytes()
    assert not Path("out/vocab.json").exists()
