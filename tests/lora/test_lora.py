"""PEFT is the oracle: the same logits with the adapter loaded, and with it merged."""

import json
from pathlib import Path

import peft
import pytest
import torch
import transformers

import fsdpconv
from tests.support.common import assert_same, language_model, load_strictly, logits, randomize, read_folder, save_dcp
from tests.support.families import FAMILIES, publish
from tests.support.peft_runs import QV, train

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
CONV1D = {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}
VARIANTS = {
    "plain": ({}, {"target_modules": QV}),
    "one layer": ({}, {"target_modules": QV, "layers_to_transform": [1]}),
    "patterns": (
        {},
        {"target_modules": QV, "rank_pattern": {"v_proj": 5}, "alpha_pattern": {r"1\.self_attn\.q_proj": 3}},
    ),
    "rslora": ({}, {"target_modules": "all-linear", "use_rslora": True}),
    "dora": ({}, {"target_modules": [*QV, "embed_tokens"], "use_dora": True}),
    "embeddings": ({}, {"target_modules": ["embed_tokens", "lm_head", "o_proj"]}),
    "tied embedding": ({"tie_word_embeddings": True}, {"target_modules": ["embed_tokens", "o_proj"]}),
    "tied head saved": ({"tie_word_embeddings": True}, {"target_modules": QV, "modules_to_save": ["lm_head"]}),
    "modules_to_save": ({}, {"target_modules": QV, "modules_to_save": ["embed_tokens", "input_layernorm"]}),
    "biases": ({"attention_bias": True}, {"target_modules": QV, "bias": "all", "lora_bias": True}),
    "fan_in_fan_out": ({"kind": "gpt2"}, CONV1D),
    "dora on conv1d": ({"kind": "gpt2"}, CONV1D | {"use_dora": True}),
}


def with_adapter(folder):
    return peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained("base"), folder)


@pytest.mark.parametrize("source", ["whole", "alone"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_equal_pefts(variant, source):
    architecture, settings = VARIANTS[variant]
    expected = logits(train(language_model(**architecture), **settings))
    assert not torch.allclose(expected, logits(load_strictly("base")), atol=1e-2)
    options = {"model": "base", "lora_config": "saved/adapter_config.json"}
    fsdpconv.convert(source, "merged", lora="merge", **options)
    torch.testing.assert_close(logits(load_strictly("merged")), expected, atol=1e-4, rtol=0)
    fsdpconv.convert(source, "adapter", lora="adapter", **options)
    assert_same(read_folder("adapter"), read_folder("saved"))
    assert torch.equal(logits(with_adapter("adapter")), expected)


@pytest.mark.parametrize("source", ["whole", "alone"])
@pytest.mark.parametrize("variant", ["plain", "one layer", "dora", "modules_to_save", "fan_in_fan_out"])
def test_alpha_alone_is_enough_where_the_weights_tell_the_rest(variant, source):
    architecture, settings = VARIANTS[variant]
    expected = logits(train(language_model(**architecture), **settings))
    result = fsdpconv.convert(source, "adapter", model="base", lora="adapter", lora_alpha=7)
    assert "scale 2.33333" in result.notes[0]
    assert torch.equal(logits(with_adapter("adapter")), expected)
    fsdpconv.convert(source, "merged", model="base", lora="merge", lora_alpha=7)
    torch.testing.assert_close(logits(load_strictly("merged")), expected, atol=1e-4, rtol=0)


def test_auto_merges_only_where_the_base_weights_are_held_and_reads_verls_file():
    train(language_model(), target_modules=QV)
    for source, file in (("whole", "model.safetensors"), ("alone", "adapter_model.safetensors")):
        with pytest.raises(fsdpconv.AmbiguousError, match="--lora-alpha"):
            fsdpconv.convert(source, f"{source}-out", model="base")
        Path(source, "lora_train_meta.json").write_text(json.dumps({"r": 3, "lora_alpha": 6, "task_type": "CAUSAL_LM"}))
        result = fsdpconv.convert(source, f"{source}-out", model="base")
        assert result.files[0].name == file and "scale 2 " in result.notes[0]
        assert fsdpconv.diff(source, f"{source}-out").equal


def test_a_large_bf16_weight_is_rounded_once_and_alike_for_any_threads():
    layers = torch.nn.Sequential(torch.nn.Linear(1100, 900, bias=False), torch.nn.Conv2d(3, 4, 2, bias=False))
    model = randomize(
        peft.get_peft_model(layers.bfloat16(), peft.LoraConfig(r=4, lora_alpha=8, target_modules=["0", "1"]))
    )
    torch.save(model.state_dict(), "w.pt")
    exact = model.float().merge_and_unload().state_dict()
    torch.testing.assert_close(wide := fsdpconv.load_state_dict("w.pt", lora_alpha=8, dtype="fp32"), dict(exact))
    for threads in (1, 5):
        fsdpconv.convert("w.pt", f"out{threads}", lora_alpha=8, threads=threads)
        assert_same(read_folder(f"out{threads}"), {name: tensor.bfloat16() for name, tensor in wide.items()})


def test_an_adapter_merges_into_a_base_that_is_published_under_other_names():
    base = FAMILIES["llava"]()
    published = publish(base)
    model = train(base, target_modules=QV)
    fsdpconv.convert("alone", "out", model="republished", lora="merge", lora_alpha=7)
    assert read_folder("out").keys() == published.keys()
    merged = load_strictly("out", transformers.AutoModelForImageTextToText).state_dict()
    torch.testing.assert_close(dict(merged), dict(model.merge_and_unload().state_dict()))


def test_an_untrained_adapter_is_sound_but_its_merge_is_warned_of():
    base = language_model()
    base.save_pretrained("base")
    save_dcp(peft.get_peft_model(base, peft.LoraConfig(target_modules=QV)).state_dict())
    assert fsdpconv.check("ckpt", model="base", lora_alpha=8).findings == []
    assert fsdpconv.check("ckpt", model="base").codes == ["no-alpha"]
    assert "equal the base" in fsdpconv.convert("ckpt", "out", lora_alpha=8).warnings[0]


def test_what_cannot_be_merged_exactly_is_refused_by_name():
    model = train(language_model(), target_modules=QV)
    state, name = model.state_dict(), "base_model.model.model.layers.0.self_attn.q_proj.base_layer.weight"
    save_dcp(state | {name: torch.zeros(64, 1, dtype=torch.bfloat16)}, "quantized")
    model.add_adapter("second", peft.LoraConfig(target_modules=QV))
    save_dcp(model.state_dict(), "several")
    Path("pissa.json").write_text('{"lora_alpha": 7, "init_lora_weights": "pissa"}')
    for source, word in (("quantized", "unquantized"), ("several", "default, second"), ("alone", "pissa")):
        with pytest.raises(fsdpconv.UnsupportedError, match=f"{word}.*--lora keep"):
            fsdpconv.convert(source, "out", model="base", lora="merge", lora_config="pissa.json")
    fsdpconv.convert("several", "out", lora="adapter", lora_alpha=7, exclude="*.second*")
    assert_same(read_folder("out"), read_folder("saved"))


def test_another_adapters_config_is_refused():
    train(language_model(), target_modules=QV)
    Path("other.json").write_text('{"r": 8, "lora_alpha": 16}')
    with pytest.raises(fsdpconv.DamagedError, match="rank 8"):
        fsdpconv.convert("whole", "out", lora_config="other.json")
