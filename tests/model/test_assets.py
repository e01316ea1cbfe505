"""The tokenizer and its kin, and where the base model is looked for."""

import json
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers

import fsdpconv
from tests.support.common import edit_json, language_model, load_strictly, logits, read_json, save_config, save_dcp


def tokenizer(size=37, **options):
    vocabulary = {f"w{number}": number for number in range(size)}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "w0"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **options)


@pytest.fixture
def model():
    model = language_model()
    save_config(model)
    tokenizer(chat_template="base").save_pretrained("base")
    save_dcp(model.state_dict())
    return model


def test_a_grown_vocabulary_is_refused_and_the_advice_brings_the_tokens(model):
    trained = tokenizer(chat_template="trained")
    trained.add_tokens(["<tool>", "</tool>"])
    trained.save_pretrained("trained")
    model.resize_token_embeddings(39, mean_resizing=False)
    save_dcp(model.state_dict(), "grown")
    (warning,) = fsdpconv.convert("grown", "lossy", model="base", allow="vocabulary").warnings
    assert "--tokenizer" in warning
    assert not fsdpconv.convert("grown", "out", model="base", tokenizer="trained").warnings
    found = transformers.AutoTokenizer.from_pretrained("out")
    assert (found.convert_tokens_to_ids("</tool>"), found.chat_template) == (38, "trained")
    assert torch.equal(logits(load_strictly("out")), logits(model))
    trained.save_pretrained("base")
    assert not fsdpconv.convert("grown", "again", model="base").warnings


def test_a_chosen_tokenizer_comes_before_the_runs_own_and_must_fit(model):
    tokenizer(30).save_pretrained("ckpt")
    tokenizer(50).save_pretrained("large")
    (warning,) = fsdpconv.convert("ckpt", "out", model="base", tokenizer="large", allow="vocabulary").warnings
    assert "50 tokens" in warning and Path("out/tokenizer.json").read_text() == Path("large/tokenizer.json").read_text()
    Path("empty").mkdir()
    with pytest.raises(fsdpconv.SourceError, match="no tokenizer"):
        fsdpconv.convert("ckpt", "none", model="base", tokenizer="empty")


@pytest.mark.parametrize("inline", [None, "run"])
def test_the_chat_template_is_the_runs_or_else_the_bases(model, inline):
    tokenizer().save_pretrained("ckpt")
    edit_json("ckpt/tokenizer_config.json", chat_template=inline)
    fsdpconv.convert("ckpt", "out", model="base")
    assert transformers.AutoTokenizer.from_pretrained("out").chat_template == (inline or "base")


def test_the_runs_image_settings_are_not_hidden_by_those_nested_in_the_base(model):
    Path("base/processor_config.json").write_text(json.dumps({"image_processor": {"size": 224}, "patch_size": 14}))
    Path("ckpt/preprocessor_config.json").write_text(json.dumps({"size": 448}))
    fsdpconv.convert("ckpt", "out", model="base")
    assert read_json("out/processor_config.json") == {"patch_size": 14}
    assert read_json("out/preprocessor_config.json") == {"size": 448}


def test_declared_files_are_copied_and_other_weights_are_not(model):
    needed = ["spm_char.model", "qformer_tokenizer/vocab.txt", "custom_generate/generate.py"]
    needed += ["preprocessor_config.json", "qformer_tokenizer/tokenizer_config.json"]
    edit_json("base/tokenizer_config.json", tokenizer_class="SpeechT5Tokenizer")
    unwanted = ["model.gguf", "original/params.json", "notes.txt", "word_shape.json"]
    for name in needed + unwanted:
        Path("base", name).parent.mkdir(exist_ok=True)
        Path("base", name).write_text("{}")
    fsdpconv.convert("ckpt", "out", model="base")
    assert [name for name in needed + unwanted if Path("out", name).exists()] == needed


@pytest.mark.parametrize("sharded", [False, True])
def test_composers_config_is_taken_from_inside_the_checkpoint(model, sharded):
    model.config.architectures = None
    stored = {"model": {"config": {"content": model.config.to_dict()}}}
    weights = {f"model.{name}": tensor for name, tensor in model.state_dict().items()}
    state = {"state": {"model": weights, "integrations": {"huggingface": stored}}}
    if sharded:
        save_dcp(state, "composer")
    else:
        torch.save(state, "composer")
    fsdpconv.convert("composer", "out")
    assert torch.equal(logits(load_strictly("out")), logits(model))


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("run/README.md", "---\nlibrary_name: transformers\nbase_model: some-org/some-model\n---\n# A card\n"),
        ("run/checkpoint-5/README.md", "---\nbase_model:\n- some-org/some-model\n---\n"),
        ("run/checkpoint-5/adapter_config.json", '{"base_model_name_or_path": "some-org/some-model"}'),
    ],
)
def test_a_base_that_a_file_names_is_suggested_and_not_fetched(model, file, text):
    save_dcp(model.state_dict(), "run/checkpoint-5/pytorch_model_fsdp_0")
    Path(file).write_text(text)
    assert "--model some-org/some-model" in fsdpconv.convert("run/checkpoint-5", "out").warnings[0]
    assert not Path("out/config.json").exists()
    assert "--model some-org/some-model" in fsdpconv.inspect("run/checkpoint-5").command
