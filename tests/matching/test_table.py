"""The shipped table."""

import copy
import fnmatch
import json
import os
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

import fsdpconv
from fsdpconv.matching import table
from fsdpconv.matching.sources import InstalledTransformers
from fsdpconv.model.assets.tokenizer import known_tokenizers
from fsdpconv.storage.hub import SMALL_FILES
from scripts.model_table.samples import sections, with_few_layers
from tests.support.common import ROOT

_FITTED_TO_THE_TENSORS = {"architectures", "model_type", "vocab_size", "id2label"}
_ADVICE = "The table is stale. Run: python -m scripts.model_table"


def test_it_was_generated_from_the_tested_transformers():
    assert json.loads(table.PATH.read_bytes().partition(b"\n")[0]) == {
        "version": table.FORMAT_VERSION,
        "transformers": transformers.__version__,
    }, _ADVICE


@pytest.mark.parametrize("model_type", ["olmoe"])
def test_the_generator_still_gives_it(model_type):
    code = f"import json, scripts.model_table.entries as e; print(json.dumps(e.entry_for({model_type!r})))"
    printed = subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True, capture_output=True).stdout
    assert json.loads(printed.splitlines()[-1]) == table.entry(model_type), _ADVICE


def meta_state(name, fields):
    """None if transformers rejects the config."""
    kind = getattr(transformers, name)
    try:
        with torch.device("meta"):
            return kind(kind.config_class.from_dict(copy.deepcopy(fields))).state_dict()
    except Exception:
        return None


def save_header(folder, fields, state):
    """A safetensors file whose values are a hole."""
    header, end = {}, 0
    for name, tensor in state.items():
        start, end = end, end + 4 * tensor.numel()
        header[name] = {"dtype": "F32", "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "config.json").write_text(json.dumps(fields))
    Path(folder, "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text)
    os.truncate(f"{folder}/model.safetensors", 8 + len(text) + end)


@pytest.fixture
def table_accepts(monkeypatch):
    """Whether the table alone accepts some tensors as the config's own class."""
    monkeypatch.setattr(InstalledTransformers, "classes", lambda self, config: [])

    def accepts(fields, state):
        save_header("ckpt", fields, state)
        report = fsdpconv.inspect("ckpt")
        return report.loads is True and report.verdict.startswith(f"{fields['architectures'][0]} ")

    return accepts


def _sample():
    """The classes that most users have, and a seeded sample of the others."""
    entries = [json.loads(line) for line in table.PATH.read_text().splitlines()[1:]]
    names = [next(iter(entry["classes"])) for _, entry in random.Random(0).sample(entries, 12)]
    usual = ["LlamaForCausalLM", "Qwen3MoeForCausalLM", "Gemma3ForConditionalGeneration", "BertForMaskedLM"]
    return list(dict.fromkeys(usual + names))


def usual_config(name):
    """The class's default config, with few layers."""
    fields = with_few_layers(json.loads(getattr(transformers, name).config_class().to_json_string(use_diff=False)), 3)
    return fields | {"architectures": [name]}


@pytest.mark.parametrize("name", _sample())
def test_it_accepts_no_model_that_lacks_a_tensor_which_transformers_needs(name, table_accepts):
    fields, kind = usual_config(name), getattr(transformers, name)
    with torch.device("meta"):
        model = kind(kind.config_class.from_dict(copy.deepcopy(fields)))
    state = model.state_dict(keep_vars=True)
    assert table_accepts(fields, state)
    excused = "|".join(model._keys_to_ignore_on_load_missing or ["$^"])
    for gone, tensor in state.items():
        rest = {key: other for key, other in state.items() if other is not tensor}
        assert not table_accepts(fields, rest) or re.search(excused, gone), gone


@pytest.mark.parametrize("name", _sample())
def test_it_accepts_no_config_under_which_transformers_builds_something_else(name, table_accepts):
    usual, rng = usual_config(name), random.Random(0)
    state = meta_state(name, usual)
    shapes = {key: tensor.shape for key, tensor in state.items()}
    for path, section in sections(usual):
        for field in sorted(section.keys() - _FITTED_TO_THE_TENSORS | {"num_experts", "per_layer_config"}):
            for value in (rng.choice(["7", "word", [1], {}]), rng.choice([None, -1, 0, 1, 7, 0.5, 2.5, True, False])):
                fields = copy.deepcopy(usual)
                dict(sections(fields))[path][field] = value
                if table_accepts(fields, state):
                    built = meta_state(name, fields)
                    assert built and {key: tensor.shape for key, tensor in built.items()} == shapes, (field, value)


_DECODER = {"hidden_act": "silu", "attention_dropout": 0.0, "torch_dtype": "bfloat16", "rms_norm_eps": 1e-6}
_DECODER |= {"hidden_size": 2048, "num_attention_heads": 16, "num_key_value_heads": 4, "num_hidden_layers": 2}
_DECODER |= {"transformers_version": "4.51.0", "rope_theta": 1e6, "use_cache": True, "eos_token_id": 2}
_QWEN = _DECODER | {"max_window_layers": 28, "sliding_window": None, "use_sliding_window": False, "rope_scaling": None}
_BANDS = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
_GEMMA = {"hidden_size": 2560, "num_hidden_layers": 2, "model_type": "gemma3_text", "sliding_window": 1024}
_SIGLIP = {"hidden_size": 1152, "num_attention_heads": 16, "num_hidden_layers": 2, "image_size": 896, "patch_size": 14}
# In the forms in which transformers 4 wrote them, as they are published.
PUBLISHED_FORMS = {
    "LlamaForCausalLM": _DECODER
    | {"rope_scaling": {"rope_type": "llama3", "factor": 32.0} | _BANDS, "eos_token_id": [2, 8, 9], "head_dim": 64},
    "MistralForCausalLM": _DECODER | {"sliding_window": None},
    "Qwen2ForCausalLM": _QWEN | {"sliding_window": 131072, "use_mrope": False},
    "Qwen3ForCausalLM": _QWEN | {"head_dim": 128, "tie_word_embeddings": True},
    "Qwen3MoeForCausalLM": _QWEN | {"num_experts": 16, "mlp_only_layers": [], "norm_topk_prob": True, "head_dim": 128},
    "Gemma3ForCausalLM": _GEMMA
    | {"cache_implementation": "hybrid", "rope_local_base_freq": 10000, "sliding_window_pattern": 6},
    "Gemma3ForConditionalGeneration": {
        "eos_token_id": [1, 106],
        "torch_dtype": "bfloat16",
        "text_config": _GEMMA | {"rope_scaling": {"factor": 8.0, "rope_type": "linear"}},
        "vision_config": _SIGLIP | {"model_type": "siglip_vision_model", "vision_use_head": False},
    },
}


@pytest.mark.parametrize("name", PUBLISHED_FORMS)
def test_the_most_trained_models_need_no_import(name):
    model_type = getattr(transformers, name).config_class.model_type
    fields = PUBLISHED_FORMS[name] | {"architectures": [name], "model_type": model_type}
    save_header("ckpt", fields, meta_state(name, fields))
    program = (
        "import sys, fsdpconv; assert fsdpconv.inspect('ckpt').loads;"
        "assert not {'torch', 'transformers'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_every_declared_tokenizer_file_is_fetched_from_the_hub():
    for name in {name for names in known_tokenizers()["files"].values() for name in names}:
        assert any(fnmatch.fnmatch(name, pattern) for pattern in SMALL_FILES), name
