"""Classes of every kind, against their own save_pretrained and from_pretrained.

A seeded sample is tried. FSDPCONV_ZOO=all tries every class, and FSDPCONV_ZOO=7 the sample of another seed.
"""

import os
import random
import re

import pytest
import torch
import transformers
from transformers.models.auto import modeling_auto

import fsdpconv
from tests.support import zoo
from tests.support.common import assert_same, language_model, read_folder, read_json, real_warnings, save_dcp

_SEED = os.environ.get("FSDPCONV_ZOO", "1")
_SIZES = {"unequal": zoo.UNEQUAL, "square": zoo.SQUARE, "half": zoo.HALF}
# One for each way in which save_pretrained changes tensors. These must not be skipped.
_ALWAYS = [
    "Glm4MoeForCausalLM",
    "Qwen3NextForCausalLM",
    "Mistral3ForConditionalGeneration",
    "Qwen3VLMoeForConditionalGeneration",
    "GraniteMoeForCausalLM",
    "NomicBertForMaskedLM",
    "ViTForImageClassification",
    "T5ForConditionalGeneration",
]


def _cases():
    tables = [table for name, table in vars(modeling_auto).items() if re.fullmatch(r"MODEL_\w*MAPPING_NAMES", name)]
    names = sorted({name for table in tables for name in table.values() if isinstance(name, str)})
    rng = random.Random(_SEED)
    chosen = names if _SEED == "all" else rng.sample(names, 40)
    cases = [(name, sizes) for name in _ALWAYS for sizes in _SIZES]
    return cases + [(name, rng.choice(sorted(_SIZES))) for name in chosen if name not in _ALWAYS]


def _as_saved(name, saved):
    """Published CLIP towers have a level that save_pretrained omits for a model that was not loaded from one."""
    levels = re.finditer(r"\b(vision|text)_model\.", name)
    spellings = [name, *(name[: level.start()] + name[level.end() :] for level in levels)]
    return next((spelling for spelling in spellings if spelling in saved), name)


def _differing(model, folder):
    loaded = type(model).from_pretrained(folder).state_dict()
    return [name for name, t in model.state_dict().items() if name not in loaded or not torch.equal(t, loaded[name])]


def _assert_keeps(before, after):
    """Fields may be added for transformers 4. No weights here hold a prediction layer."""
    for name, value in before.items():
        if isinstance(value, dict):
            _assert_keeps(value, after[name])
        elif name == "layers_block_type":  # Only the older word is read by both.
            assert after[name] in (value, ["mamba" if kind == "linear_attention" else kind for kind in value])
        elif name != "tie_word_embeddings" or "architectures" in before:  # A section's follows the top's.
            assert after[name] == (0 if name == "num_nextn_predict_layers" and value else value), name


def _published(name, sizes):
    model = zoo.small_model(name, _SIZES[sizes])
    try:
        model.save_pretrained("expected")
        is_usable = not _differing(model, "expected")
    except Exception:
        is_usable = False
    if not is_usable:
        assert name not in _ALWAYS
        pytest.skip(f"transformers cannot build {name} this small, or does not read back what it saves.")
    return model


@pytest.mark.parametrize(("name", "sizes"), _cases())
def test_the_result_is_what_save_pretrained_writes(name, sizes):
    model = _published(name, sizes)
    os.renames("expected/config.json", "base/config.json")
    save_dcp({"model": model.state_dict()})
    result = fsdpconv.convert("ckpt", "out", model="base")
    assert real_warnings(result) == []
    assert result.loads and result.verdict.startswith(f"{name} opens this")
    _assert_keeps(read_json("base/config.json"), read_json("out/config.json"))
    assert _differing(model, "out") == []
    saved = read_folder("expected")
    if name.startswith("Qwen3VLMoe") and sizes == "unequal":  # As published, unless a stack is square.
        saved |= {key: tensor.mT for key, tensor in saved.items() if ".experts." in key}
    assert_same({_as_saved(key, saved): tensor for key, tensor in read_folder("out").items()}, saved)


@pytest.mark.parametrize("model_type", ["exaone", "sarvam_moe"])
def test_a_type_that_borrows_anothers_class_keeps_its_own_published_names(model_type):
    model = language_model(model_type, **{"moe_intermediate_size": 8} if "moe" in model_type else {})
    model.save_pretrained("expected")
    os.renames("expected/config.json", "base/config.json")
    save_dcp(model.state_dict())
    fsdpconv.convert("ckpt", "out", model="base")
    assert_same(read_folder("out"), read_folder("expected"))


def test_a_decoder_that_was_joined_to_an_encoder_keeps_its_tie():
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1, "intermediate_size": 8}
    parts = transformers.ViTConfig(**sizes), transformers.BertConfig(vocab_size=11, **sizes)
    model = transformers.VisionEncoderDecoderModel(
        transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(*parts)
    )
    model.save_pretrained("expected")
    os.renames("expected/config.json", "base/config.json")
    save_dcp(model.state_dict())
    fsdpconv.convert("ckpt", "out", model="base")
    assert_same(read_folder("out"), read_folder("expected"))
