"""The config and the other files of the result."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch

import fsdpconv
from tests.support.common import (
    FIXTURES,
    edit_json,
    language_model,
    load_strictly,
    logits,
    read_folder,
    read_json,
    save_config,
    save_dcp,
)
from tests.support.families import FAMILIES


@pytest.fixture
def model():
    model = language_model()
    save_config(model)
    save_dcp({"model": model.state_dict()})
    return model


def write(folder, **files):
    for name, text in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def test_files_beside_the_checkpoint_win_and_the_base_fills_the_gaps(model):
    write("ckpt", **{"tokenizer.json": '{"added": 1}', "tokenizer_config.json": "{}", "trainer_state.json": "{}"})
    base = {
        "tokenizer.json": "{}",
        "vocab.json": "{}",
        "merges.txt": "",
        "generation_config.json": "{}",
        "notes.md": "",
    }
    write("base", **base, **{"preprocessor_config.json": "{}"})
    write("ckpt", **{"chat_template.jinja": "a", "additional_chat_templates/tools.jinja": "b"})
    origins = {file.name: file.origin for file in fsdpconv.convert("ckpt", "out", model="base").files if file.origin}
    from_base = ["config.json", "generation_config.json", "preprocessor_config.json"]
    beside = ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "additional_chat_templates/tools.jinja"]
    assert origins == dict.fromkeys(from_base, "base") | dict.fromkeys(beside, "ckpt")
    assert all(
        Path("out", name).read_bytes() == Path(origin, name).read_bytes()
        for name, origin in origins.items()
        if name != "config.json"
    )


def test_remote_code_is_copied_with_what_it_imports(model):
    edit_json("base/config.json", auto_map={"AutoModel": "modeling_x.X", "AutoConfig": "org/other--configuration_y.Y"})
    write(
        "base",
        **{
            "modeling_x.py": "from .layers import A\nfrom . import util\n",
            "layers.py": "",
            "util.py": "",
            "train.py": "",
        },
    )
    fsdpconv.convert("ckpt", "out", model="base")
    assert sorted(path.name for path in Path("out").glob("*.py")) == ["layers.py", "modeling_x.py", "util.py"]


def test_an_absent_config_and_tokenizer_are_warned_of(model):
    warnings = fsdpconv.convert("ckpt", "out").warnings
    assert [("config" in w, "tokenizer" in w, "--model" in w) for w in warnings] == [
        (True, False, True),
        (False, True, True),
    ]


def test_the_config_is_patched_raw_and_each_change_is_reported(model, cli):
    edit_json("base/config.json", architectures=["FSDPLlamaForCausalLM"], homemade={"a": [1]}, dtype="float32")
    before = read_json("base/config.json")
    said = cli("to-safetensors", "ckpt", "out", "--model", "base", "--dtype", "fp16").out
    changes = {"architectures": ["LlamaForCausalLM"], "dtype": "float16", "torch_dtype": "float16"}
    assert read_json("out/config.json") == before | changes
    assert all(f"config.json: {field}: " in said for field in changes)
    assert load_strictly("out").dtype == torch.float16


def test_a_stale_dtype_is_corrected_without_a_cast(model):
    edit_json("base/config.json", torch_dtype="bfloat16")
    fsdpconv.convert("ckpt", "out", model="base")
    assert torch.equal(logits(load_strictly("out")), logits(model))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_from_windows_gives_a_folder_that_loads(encoding, model):
    Path("base/config.json").write_text(json.dumps(read_json("base/config.json"), indent=1), encoding, newline="\r\n")
    fsdpconv.convert("ckpt", "out", model="base")
    assert torch.equal(logits(load_strictly("out")), logits(model))


@pytest.mark.parametrize("changes", [{"hidden_size": 32}, {"hidden_size": 32, "vocab_size": 50}])
def test_another_models_config_is_refused(changes, model):
    edit_json("base/config.json", **changes)
    with pytest.raises(fsdpconv.DamagedError, match=r"shape \[37, 16\].*config"):
        fsdpconv.convert("ckpt", "out", model="base")


def test_a_vocabulary_is_not_patched_where_the_head_disagrees(model):
    save_dcp(model.state_dict() | {"model.embed_tokens.weight": torch.rand(40, 16)}, "resized")
    with pytest.raises(fsdpconv.DamagedError, match=r"embed_tokens.weight has the shape \[40, 16\]"):
        fsdpconv.convert("resized", "out", model="base")


def test_an_equal_tied_head_is_dropped_only_from_the_folder():
    example = FIXTURES / "example"
    fsdpconv.convert(example / "checkpoint-100", "out", model=example / "base-model")
    assert "lm_head.weight" not in read_folder("out")
    assert "lm_head.weight" in fsdpconv.load_state_dict(example / "checkpoint-100", model=example / "base-model")


def test_the_config_is_found_above_the_folder_that_was_named(model):
    os.renames("ckpt", "checkpoint-1/pytorch_model_fsdp_0")
    shutil.copy("base/config.json", "checkpoint-1")
    fsdpconv.convert("checkpoint-1/pytorch_model_fsdp_0", "out")
    assert torch.equal(logits(load_strictly("out")), logits(model))


@pytest.mark.parametrize(("dtype", "text", "vision"), [("bf16", "bfloat16", "bfloat16"), (None, "float32", "float16")])
def test_nested_dtypes_follow_a_cast_and_the_language_models_follows_the_weights(dtype, text, vision):
    model = FAMILIES["llava"]()
    model.config.text_config.dtype = model.config.vision_config.dtype = torch.float16
    save_config(model)
    save_dcp(model.state_dict())
    fsdpconv.convert("ckpt", "out", model="base", dtype=dtype)
    config = read_json("out/config.json")
    assert (config["text_config"]["dtype"], config["vision_config"]["dtype"]) == (text, vision)
