"""The tokenizer, the chat template and the end tokens, as transformers 5 and 4.57 read them."""

import argparse
import json
import os
import shutil
import time
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers

import fsdpconv
from tests.support import transformers4, zoo
from tests.support.common import edit_json, language_model, read_json, save_config, save_dcp
from tests.support.families import FAMILIES

WORDS = ["<pad>", "<unk>", "<end>", "<turn>", "<tool>", "one", "two", "three"]
END, TURN, TOOL = 2, 3, 4
NAMED = {"unk_token": "<unk>", "pad_token": "<pad>", "eos_token": "<end>"}
TRAINED = "{% for message in messages %}{% generation %}{{ message.content }}<turn>{% endgeneration %}\n{% endfor %}"


def tokenizer(**options):
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<unk>"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    inner.add_special_tokens(WORDS[:5])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **NAMED | options)


def facts(folder):
    import transformers

    opened = transformers.AutoTokenizer.from_pretrained(folder)
    encoded = dict(opened("one<turn>two three <tool><end>"))
    return {
        "encoded": encoded,
        "text": opened.decode(encoded["input_ids"], skip_special_tokens=True),
        "special": sorted(set(opened.all_special_ids)),
        "image": getattr(opened, "image_token", None),
        "end": opened.eos_token_id,
        "template": opened.chat_template,
    }


def read_by_both(name):
    found = facts("out")
    assert transformers4.call(facts, "out") == found
    return found[name]


def assert_template(wanted):
    assert read_by_both("template") == wanted
    assert read_json("out/tokenizer_config.json").get("chat_template", wanted) == wanted


def assert_ends(*stops):
    """The first is the tokenizer's own."""
    generation, config = (read_json(f"out/{name}.json")["eos_token_id"] for name in ("generation_config", "config"))
    assert generation in (list(stops), *stops[: len(stops) == 1]) and config in (stops[0], list(stops))
    assert read_by_both("end") == stops[0] and read_json("out/tokenizer_config.json")["eos_token"] == WORDS[stops[0]]


def publish_tokenizer(folder, **fields):
    """As transformers 4 wrote it."""
    tokenizer().save_pretrained(folder)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": ["input_ids"]} | NAMED | fields
    Path(folder, "tokenizer_config.json").write_text(json.dumps(settings))
    Path(folder, "special_tokens_map.json").write_text(json.dumps(NAMED))


@pytest.fixture
def model():
    """A published chat model, and a checkpoint of the weights alone."""
    (model := language_model()).save_pretrained("base")
    publish_tokenizer("base", chat_template="BASE{{ eos_token }}")
    save_dcp(model.state_dict(), "run/checkpoint-1")
    return model


def convert(**options):
    return fsdpconv.convert("run/checkpoint-1", "out", model="base", **options)


def refusal(**options):
    with pytest.raises(fsdpconv.Error) as refused:
        convert(**options)
    assert not Path("out").exists()
    return refused.value


def save_arguments(**fields):
    fields = {"output_dir": "run", "eos_token": None, "chat_template_path": None, "hub_token": "hf_secret"} | fields
    torch.save(argparse.Namespace(**fields), "run/checkpoint-1/training_args.bin")


def trained_by(kind, **options):
    trained = kind().train_new_from_iterator(["one two three"] * 5, 300, show_progress=False)
    trained.save_pretrained("trained")
    return kind.from_pretrained("trained", **options)


@pytest.mark.parametrize(
    "make",
    [
        lambda: tokenizer(extra_special_tokens=["<turn>", "<tool>"]),
        lambda: tokenizer(extra_special_tokens={"image_token": "<tool>"}),
        lambda: trained_by(transformers.LlamaTokenizer, add_prefix_space=True, add_bos_token=False),
        lambda: trained_by(transformers.LlamaTokenizer, add_prefix_space=False, add_bos_token=True),
        lambda: trained_by(transformers.GemmaTokenizer, add_bos_token=False, add_eos_token=True),
        lambda: trained_by(transformers.Qwen2Tokenizer, extra_special_tokens=["<turn>"]),
    ],
)
def test_a_tokenizer_that_5_has_saved_is_the_same_in_both(make):
    save_dcp((model := language_model(vocab_size=320)).state_dict())
    save_config(model, "ckpt")
    make().save_pretrained("ckpt")
    fsdpconv.convert("ckpt", "out")
    assert facts("out") == transformers4.call(facts, "out") == facts("ckpt")


def test_llamas_legacy_flag_outlives_a_save_by_5():
    save_dcp((model := language_model(vocab_size=320)).state_dict())
    save_config(model, "ckpt")
    (trained := trained_by(transformers.LlamaTokenizer, legacy=True)).save_pretrained("ckpt")
    fsdpconv.convert("ckpt", "out")
    assert transformers.AutoTokenizer.from_pretrained("out")("one</s>two") == trained("one</s>two")


def test_published_files_stay_as_they_are(model):
    edit_json("base/generation_config.json", eos_token_id=[TURN, END])
    convert(strict=True)
    for path in Path("base").glob("*.json"):
        assert Path("out", path.name).read_bytes() == path.read_bytes()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_the_option_gives_every_reader_the_template(encoding, line_end, model):
    publish_tokenizer("run/checkpoint-1", chat_template="RUN")
    Path("base/additional_chat_templates").mkdir()
    Path("base/additional_chat_templates/tool_use.jinja").write_text("TOOLS")
    Path("base/processor_config.json").write_text(json.dumps({"chat_template": "PROCESSOR"}))
    Path("own.jinja").write_text(TRAINED, encoding, newline=line_end)
    convert(chat_template="own.jinja")
    assert_template(TRAINED)
    assert read_json("out/processor_config.json") == {"chat_template": TRAINED}


def test_the_option_takes_a_tokenizers_settings_too(model):
    publish_tokenizer("other", chat_template=TRAINED)
    convert(chat_template="other/tokenizer_config.json")
    assert_template(TRAINED)


@pytest.mark.parametrize(("text", "cause"), [(None, "not a file"), (" \n", "no chat template"), ("{% if %}", "Jinja")])
def test_a_template_that_cannot_work_is_refused(text, cause, model):
    if text:
        Path("own.jinja").write_text(text)
    assert cause in str(refusal(chat_template="own.jinja"))


@pytest.mark.parametrize("name", ["chat_template.jinja", "chat_template.json"])
def test_the_runs_template_replaces_the_one_inside_the_bases_settings(name, model):
    Path("run/checkpoint-1", name).write_text(json.dumps({"chat_template": TRAINED}) if "json" in name else TRAINED)
    convert()
    assert_template(TRAINED)


def test_nemo_rl_keeps_its_tokenizer_beside_the_weights(model):
    save_dcp(model.state_dict(), "step_1/policy/weights/model")
    tokenizer(chat_template=TRAINED, eos_token="<turn>").save_pretrained("step_1/policy/tokenizer")
    for source in ("step_1/policy/weights/model", "step_1/policy/weights", "step_1/policy", "step_1"):
        fsdpconv.convert(source, "out", model="base", overwrite=True)
        assert_template(TRAINED)
        assert_ends(TURN, END)


def test_the_template_that_trl_names_is_found_where_the_run_was_launched(model, monkeypatch):
    Path("chat.jinja").write_text(TRAINED)
    save_arguments(chat_template_path="chat.jinja", eos_token="<turn>")
    Path("elsewhere").mkdir()
    Path("elsewhere/chat.jinja").write_text("OTHER")
    with monkeypatch.context() as elsewhere:
        elsewhere.chdir("elsewhere")
        fsdpconv.convert("../run/checkpoint-1", "../out", model="../base")
    assert_template(TRAINED)
    assert_ends(TURN, END)


@pytest.mark.parametrize("fate", ["gone", "edited since", "a link to a secret", "only the base's"])
def test_a_trained_template_that_is_not_at_hand_is_refused(fate, model):
    save_arguments(chat_template_path="chat.jinja")
    Path("trained.jinja").write_text(TRAINED)
    if fate == "edited since":
        os.utime(shutil.copy("trained.jinja", "chat.jinja"), (time.time() + 3600,) * 2)
    if fate == "a link to a secret":
        Path("chat.jinja").symlink_to(shutil.copy("trained.jinja", "id_rsa"))
    error = refusal(tokenizer="base" if fate == "only the base's" else None)
    assert error.code == "chat" and "--chat-template" in str(error)
    convert(chat_template="trained.jinja")
    assert_template(TRAINED)


@pytest.mark.parametrize(
    "remedy", [{"tokenizer": "chat-model"}, {"chat_template": "chat-model/chat_template.jinja", "eos_token": "<turn>"}]
)
def test_a_template_that_was_cloned_from_a_model_needs_its_end_token_too(remedy, model):
    tokenizer(chat_template=TRAINED, eos_token="<turn>").save_pretrained("chat-model")
    save_arguments(chat_template_path="someone/chat-model")
    assert refusal(chat_template="chat-model/chat_template.jinja").code == "chat"
    convert(**remedy)
    assert_template(TRAINED)
    assert read_by_both("end") == TURN


def test_arguments_that_are_cut_short_are_refused(model):
    save_arguments(eos_token="<turn>")
    os.truncate("run/checkpoint-1/training_args.bin", 200)
    assert refusal().code == "chat"
    tokenizer(eos_token="<turn>").save_pretrained("trained")
    convert(tokenizer="trained")
    assert_ends(TURN, END)


def test_an_end_token_that_the_tokenizer_lacks_is_refused(model):
    save_arguments(eos_token="three!")
    assert refusal().code == "chat"
    assert "'<turn>'" in str(refusal(eos_token="turn"))


SIGNS = {
    "run/README.md": "---\ntags:\n- sft\n- trl\n---\n",
    "run/checkpoint-1/trainer_state.json": '{"mean_token_accuracy": 1}',
}


@pytest.mark.parametrize("sign", SIGNS)
@pytest.mark.parametrize("template", [None, "{{ messages }}<turn>"])
def test_a_trl_run_that_saved_nothing_needs_a_base_that_is_fit_for_chat(template, sign, model):
    Path(sign).write_text(SIGNS[sign])
    assert any("--chat-template" in note for note in convert(dry_run=True).notes)
    publish_tokenizer("base", chat_template=template)
    assert refusal().code == "chat"
    assert convert(tokenizer="base", dry_run=True).loads
    Path("chat.jinja").write_text(TRAINED)
    assert refusal(chat_template="chat.jinja").code == "chat"
    convert(chat_template="chat.jinja", eos_token="<turn>")
    assert_template(TRAINED)
    assert_ends(TURN)


def test_a_template_that_never_stops_is_refused_whatever_the_tokenizer(model):
    sign = next(iter(SIGNS))
    Path(sign).write_text(SIGNS[sign])
    Path("chat.jinja").write_text(TRAINED)
    assert "--eos-token" in str(refusal(chat_template="chat.jinja", tokenizer="base"))
    assert "never stop" in convert(chat_template="chat.jinja", eos_token="<end>", dry_run=True).warnings[0]
    convert(chat_template="chat.jinja", tokenizer="base", eos_token="<turn>")
    assert_ends(TURN)


def test_the_option_replaces_the_end_tokens(model):
    save_arguments(eos_token="<tool>")
    convert(eos_token=["<turn>", "<end>"])
    assert_ends(TURN, END)


@pytest.mark.parametrize("by", ["arguments", "tokenizer", "config", "generation config", "set-config"])
def test_each_sign_of_a_new_end_token_reaches_every_file(by, model):
    if by == "arguments":
        save_arguments(eos_token="<turn>")
    if by == "tokenizer":
        tokenizer(eos_token="<turn>").save_pretrained("run/checkpoint-1")
    if by == "config":
        model.config.eos_token_id = TURN
        save_config(model, "run/checkpoint-1")
    if by == "generation config":
        transformers.GenerationConfig(eos_token_id=[TURN, END]).save_pretrained("run/checkpoint-1")
    convert(set_config={"eos_token_id": TURN} if by == "set-config" else None)
    assert_ends(TURN, END)


def test_without_a_generation_config_the_config_has_every_stop(model):
    os.remove("base/generation_config.json")
    save_arguments(eos_token="<turn>")
    convert()
    assert transformers.AutoModelForCausalLM.from_pretrained("out").generation_config.eos_token_id == [TURN, END]


def test_a_classs_default_id_is_not_taken_for_a_trained_end_token(model):
    model.config.eos_token_id = WORDS.index("two")
    save_config(model, "run/checkpoint-1")
    convert()
    assert read_by_both("end") == END


def test_an_id_that_is_not_for_generation_stays():
    """CLIP pools by it."""
    save_dcp((clip := zoo.small_model("CLIPModel")).state_dict())
    save_config(clip, "ckpt")
    tokenizer(eos_token="<turn>").save_pretrained("ckpt")
    fsdpconv.convert("ckpt", "out")
    assert read_json("out/config.json")["text_config"] == read_json("ckpt/config.json")["text_config"]


def test_the_option_needs_a_tokenizer():
    (model := language_model()).save_pretrained("base")
    save_dcp(model.state_dict(), "run/checkpoint-1")
    assert "--tokenizer" in str(refusal(eos_token="<turn>"))
    publish_tokenizer("trained")
    convert(eos_token="<turn>", tokenizer="trained")
    assert_ends(TURN)


@pytest.mark.parametrize("has_tokenizer", [False, True])
def test_the_defaults_of_a_config_from_scratch_do_not_change_the_tokenizer(has_tokenizer, model):
    model.config.bos_token_id, model.config.eos_token_id = 5, TURN
    save_config(model, "run/checkpoint-1")
    if has_tokenizer:
        tokenizer().save_pretrained("run/checkpoint-1")
    convert()
    assert read_by_both("end") == read_json("out/generation_config.json")["eos_token_id"] == END


def test_a_copy_of_the_bases_tokenizer_above_the_checkpoint_does_not_silence_its_arguments(model):
    publish_tokenizer("run", chat_template="BASE{{ eos_token }}")
    Path("chat.jinja").write_text(TRAINED)
    save_arguments(chat_template_path="chat.jinja", eos_token="<turn>")
    convert()
    assert_template(TRAINED)
    assert_ends(TURN, END)


@pytest.mark.parametrize("by", ["tokenizer", "eos_token_id", "text_config.eos_token_id"])
def test_a_multimodal_model_stops_at_its_new_end_token(by):
    save_dcp((model := FAMILIES["gemma3"]()).state_dict())
    save_config(model, "ckpt")
    edit_json("ckpt/config.json", eos_token_id=END)
    tokenizer(eos_token="<turn>" if by == "tokenizer" else "<end>").save_pretrained("ckpt")
    fsdpconv.convert("ckpt", "out", set_config={} if by == "tokenizer" else {by: TURN})
    stops = type(model).from_pretrained("out").generation_config.eos_token_id
    assert stops in (TURN, [TURN, END]) and read_by_both("end") == TURN
