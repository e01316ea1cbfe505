"""Checkpoints that hold a part of a model, or more than one."""

import json
import subprocess
import sys

import pytest
import torch
import transformers

import fsdpconv
from tests.support import zoo
from tests.support.common import (
    assert_same,
    edit_json,
    language_model,
    load_strictly,
    logits,
    randomize,
    read_folder,
    read_json,
    real_warnings,
    save_config,
    save_dcp,
)
from tests.support.families import FAMILIES, publish


def prefixed(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


@pytest.mark.parametrize("wrapper", ["", "model."])
@pytest.mark.parametrize(
    ("name", "trained"),
    [
        ("BartForConditionalGeneration", ("model.decoder.", "lm_head")),
        ("T5ForConditionalGeneration", ("decoder.block.1.",)),
        ("BertForSequenceClassification", ("classifier.",)),
    ],
)
def test_the_trained_part_alone_stays_of_its_class(name, trained, wrapper):
    model = zoo.small_model(name)
    model.save_pretrained("base")
    state = {key: tensor for key, tensor in model.state_dict().items() if key.startswith(trained)}
    for tensor in state.values():
        tensor += 1
    save_dcp({"state_dict": prefixed(wrapper, state)})
    assert "--fill-missing" in real_warnings(fsdpconv.convert("ckpt", "part", model="base", allow="missing"))[0]
    assert real_warnings(fsdpconv.convert("ckpt", "out", model="base", fill_missing=True)) == []
    assert read_json("out/config.json")["architectures"] == [name]
    assert_same(load_strictly("out", type(model)).state_dict(), model.state_dict())


def test_an_encoder_alone_is_taken_for_one_with_a_note_that_can_be_answered():
    save_config(zoo.small_model("T5ForConditionalGeneration"))
    save_dcp(zoo.small_model("T5EncoderModel").state_dict())
    assert any("were frozen" in note for note in fsdpconv.convert("ckpt", "first", model="base").notes)
    result = fsdpconv.convert("ckpt", "out", model="base", set_config={"architectures": ["T5EncoderModel"]})
    assert result.verdict.startswith("T5EncoderModel opens") and not any("frozen" in note for note in result.notes)


def test_a_teacher_that_fits_better_is_not_taken_for_the_student():
    teacher, student = language_model(), language_model(num_hidden_layers=1, seed=1)
    save_config(teacher)
    save_dcp(prefixed("teacher.", teacher.state_dict()) | prefixed("student.", student.state_dict()))
    with pytest.raises(fsdpconv.AmbiguousError, match=r"--include 'student\.\*'"):
        fsdpconv.convert("ckpt", "out", model="base")


@pytest.mark.parametrize("base", ["Wav2Vec2ForPreTraining", "Wav2Vec2ForCTC"])
def test_a_speech_model_gets_the_vocabulary_of_its_head(base):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    sizes |= {"conv_dim": (8, 8), "conv_kernel": (3, 3), "conv_stride": (2, 2), "num_conv_pos_embedding_groups": 2}
    transformers.Wav2Vec2Config(**sizes, architectures=[base]).save_pretrained("base")
    model = randomize(transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(**sizes, vocab_size=41)))
    save_dcp(model.state_dict())
    assert real_warnings(fsdpconv.convert("ckpt", "out", model="base")) == []
    assert_same(load_strictly("out", transformers.AutoModelForCTC).state_dict(), model.state_dict())


def test_the_text_side_of_a_multimodal_base_gets_its_own_config():
    whole = FAMILIES["gemma3"]()
    whole.save_pretrained("base")
    model = randomize(transformers.Gemma3ForCausalLM(whole.config.text_config), seed=1)
    save_dcp(model.state_dict())
    assert real_warnings(fsdpconv.convert("ckpt", "out", model="base")) == []
    torch.testing.assert_close(logits(load_strictly("out")), logits(model))


def test_positions_that_save_pretrained_leaves_out_but_training_changes_are_kept():
    model = zoo.small_model("MarianMTModel")
    save_config(model)
    save_dcp(model.state_dict())
    fsdpconv.convert("ckpt", "out", model="base")
    assert_same(type(model).from_pretrained("out").state_dict(), model.state_dict())


def test_a_nested_quantization_config_goes_too():
    model = FAMILIES["llava"]()
    save_config(model)
    text = read_json("base/config.json")["text_config"]
    edit_json("base/config.json", text_config=text | {"quantization_config": {"quant_method": "gptq"}})
    save_dcp(model.state_dict())
    fsdpconv.convert("ckpt", "out", model="base")
    assert read_json("out/config.json")["text_config"] == text


def test_a_stray_scale_does_not_hide_another_models_config():
    save_config(language_model(hidden_size=32))
    save_dcp(language_model().state_dict() | {"a.input_scale": torch.ones(1)})
    with pytest.raises(fsdpconv.DamagedError, match="has the shape"):
        fsdpconv.convert("ckpt", "out", model="base")


def test_settings_that_transformers_would_stumble_over():
    save_config(language_model())
    save_dcp(language_model().state_dict())
    with pytest.raises(fsdpconv.DamagedError, match="--allow config"):
        fsdpconv.convert("ckpt", "out", model="base", set_config="pad_token_id=60")
    with pytest.raises(fsdpconv.UsageError, match="gives text"):
        fsdpconv.convert("ckpt", "second", model="base", set_config='num_hidden_layers="2"')


@pytest.mark.parametrize("options", [{"include": "*"}, {"rename": "nothing=else"}, {"fill_missing": True}])
def test_a_number_of_experts_that_the_config_leaves_out_is_kept_through_other_options(options):
    model = FAMILIES["qwen3_moe"]()
    published = publish(model)
    fields = read_json("published/config.json")
    with open("published/config.json", "w") as file:
        json.dump(
            {name: value for name, value in fields.items() if name not in ("num_experts", "num_local_experts")}, file
        )
    save_dcp(model.state_dict())
    assert fsdpconv.convert("ckpt", "out", model="published", **options).loads
    assert_same(read_folder("out"), published)
    torch.testing.assert_close(logits(load_strictly("out")), logits(model))


@pytest.mark.parametrize(("lost", "count"), [("10.", 3), ("0.", 3), ("4.up_proj", 1)])
def test_only_the_experts_that_are_lost_are_counted_as_missing(lost, count):
    published = publish(FAMILIES["qwen3_moe"]())
    save_dcp({name: tensor for name, tensor in published.items() if f"layers.1.mlp.experts.{lost}" not in name})
    with pytest.raises(fsdpconv.DamagedError, match=rf"lacks {count} tensors? .*experts\.{lost}"):
        fsdpconv.convert("ckpt", "out", model="published")


@pytest.mark.parametrize("lost", ["10.", "4.up_proj"])
def test_leaving_out_one_expert_excuses_no_other(lost):
    published = publish(FAMILIES["qwen3_moe"]())
    save_dcp({name: tensor for name, tensor in published.items() if f"layers.1.mlp.experts.{lost}" not in name})
    for selection in ({"exclude": "*.experts.3.*"}, {"include": ["*.experts.4.*", "*.experts.10.*"]}):
        with pytest.raises(fsdpconv.DamagedError, match="lacks"):
            fsdpconv.convert("ckpt", "out", model="published", **selection)
    done = fsdpconv.convert("ckpt", "out", model="published", exclude=f"*.experts.{lost}*")
    assert "does not open this" in done.verdict
    fsdpconv.convert("ckpt", "first", model="published", include="*.experts.0.*")
    assert_same(read_folder("first"), {name: t for name, t in published.items() if ".experts.0." in name})


def test_a_checkpoint_that_holds_just_what_is_selected_needs_no_transformers():
    model = FAMILIES["qwen3_moe"]()
    published = publish(model)
    save_dcp({name: tensor for name, tensor in model.state_dict().items() if "layers.0.mlp.experts." in name})
    code = (
        "import sys, fsdpconv; "
        "assert fsdpconv.convert('ckpt', 'out', model='published', include='*.0.mlp.experts.*').loads is False; "
        "assert 'transformers' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
    assert_same(read_folder("out"), {name: t for name, t in published.items() if "layers.0.mlp.experts." in name})
    with pytest.raises(fsdpconv.DamagedError, match="lacks"):
        fsdpconv.convert("ckpt", "wider", model="published", include="model.*")
