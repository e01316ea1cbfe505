"""check --run, against from_pretrained."""

import shutil
from pathlib import Path

import pytest
import torch
import transformers

import fsdpconv
from fsdpconv.checks.running.model import logits_of, streamed_model
from fsdpconv.job import open_job
from fsdpconv.notes import Notes
from fsdpconv.options import parse_options
from fsdpconv.pipeline.stages import prepare
from fsdpconv.storage.open_files import OpenFiles
from tests.support import zoo
from tests.support.common import FIXTURES, IDS, load_strictly, logits, randomize, save_config, save_dcp
from tests.support.published import SMOL, download

EXAMPLE = FIXTURES / "example"


@pytest.mark.parametrize(
    "name",
    [
        "LlamaForCausalLM",
        "GPT2LMHeadModel",
        "Gemma2ForCausalLM",
        "MambaForCausalLM",
        "Qwen3MoeForCausalLM",
        "GptOssForCausalLM",
        "Glm4MoeForCausalLM",
        "LlavaForConditionalGeneration",
        "Gemma3ForConditionalGeneration",
    ],
)
def test_the_logits_are_from_pretraineds(name, monkeypatch):
    monkeypatch.setattr("fsdpconv.checks.running.model._KEPT_ELEMENTS", 0)
    monkeypatch.setattr("fsdpconv.checks.running.streamed._ELEMENTS_AT_ONCE", 200)
    model = zoo.small_model(name)
    model.save_pretrained("expected")
    save_config(model)
    save_dcp(model.state_dict())
    with OpenFiles() as files:
        weights = prepare(open_job("ckpt", parse_options({"model": "base"}), files, Notes()))
        found = logits_of(
            streamed_model(weights.tensors, weights.config, None, trust_remote_code=False), IDS[0].tolist()
        )
    torch.testing.assert_close(found, logits(type(model).from_pretrained("expected"))[0], atol=1e-4, rtol=1e-4)


def test_weights_that_the_model_changes_in_place(monkeypatch):
    monkeypatch.setattr("fsdpconv.checks.running.model._KEPT_ELEMENTS", 0)
    config = transformers.RwkvConfig(vocab_size=37, hidden_size=16, num_hidden_layers=4, rescale_every=1)
    randomize(transformers.RwkvForCausalLM(config)).save_pretrained("model")
    with OpenFiles() as files:
        weights = prepare(open_job("model", parse_options({}), files, Notes()))
        found = logits_of(
            streamed_model(weights.tensors, weights.config, None, trust_remote_code=False), IDS[0].tolist()
        )
    torch.testing.assert_close(found, logits(load_strictly("model"))[0], atol=1e-4, rtol=1e-4)


def test_the_loss_and_the_continuation_of_a_text(cli):
    Path("text").write_text(text := "every shard is back in its place")
    report = fsdpconv.check(EXAMPLE / "checkpoint-100", model=EXAMPLE / "base-model", text="text", prompt="every")
    fsdpconv.convert(EXAMPLE / "checkpoint-100", "out", model=EXAMPLE / "base-model")
    ids = transformers.AutoTokenizer.from_pretrained("out")(text, return_tensors="pt").input_ids
    expected = transformers.AutoModelForCausalLM.from_pretrained("out")(ids, labels=ids).loss.item()
    assert report.ok and report.run.loss == pytest.approx(expected, abs=1e-5)
    assert report.run.continuation.strip() == text.removeprefix("every ")
    assert f"Loss {expected:.2f}" in cli("check", "out", "--text", "text").out


def test_the_prompt_goes_through_the_chat_template():
    shutil.copytree(EXAMPLE / "base-model", "base")
    Path("base/chat_template.jinja").write_text("{{ messages[0].content }}{{ ' shard is' if add_generation_prompt }}")
    report = fsdpconv.check(EXAMPLE / "checkpoint-100", model="base", prompt="every")
    assert report.run.continuation == "back in its place"


def test_a_prompt_that_the_chat_template_refuses_is_given_as_it_is():
    shutil.copytree(EXAMPLE / "base-model", "base")
    Path("base/chat_template.jinja").write_text("{{ raise_exception('A system turn comes first') }}")
    report = fsdpconv.check(EXAMPLE / "checkpoint-100", model="base", prompt="every")
    assert report.run.continuation == "shard is back in its place"
    assert any("A system turn comes first" in warning for warning in report.warnings)


def test_values_that_overflow_only_when_it_runs_are_damage():
    state = fsdpconv.load_state_dict(EXAMPLE / "checkpoint-100")
    state["model.norm.weight"].fill_(3e38)
    save_dcp(state)
    assert fsdpconv.check("ckpt", model=EXAMPLE / "base-model").ok
    report = fsdpconv.check("ckpt", model=EXAMPLE / "base-model", run=True)
    assert [(finding.severity, finding.kind) for finding in report.findings] == [("damage", "loss")]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("BertForMaskedLM", "no causal language"),
        ("T5ForConditionalGeneration", "no causal"),
        ("LlamaForCausalLM", "--tokenizer"),
    ],
)
def test_it_says_what_it_cannot_run(name, words):
    zoo.small_model(name).save_pretrained("model")
    report = fsdpconv.check("model", run=True)
    assert report.ok and report.run is None and words in report.warnings[0]


def swap_gate_and_up(state):
    return {
        name: state[name.replace("gate_", "up_") if "gate_" in name else name.replace("up_", "gate_")] for name in state
    }


def permute_q_and_k(state):
    def permuted(weight):
        return weight.unflatten(0, (-1, 2, 32)).transpose(1, 2).flatten(0, 2)

    return {name: permuted(t) if name.endswith(("q_proj.weight", "k_proj.weight")) else t for name, t in state.items()}


@pytest.mark.network
@pytest.mark.parametrize(
    ("spoil", "severities"), [(swap_gate_and_up, ["damage"]), (permute_q_and_k, ["damage", "note"])]
)
def test_what_no_shape_shows_is_reported(spoil, severities):
    base = download(SMOL)
    save_dcp(spoil(fsdpconv.load_state_dict(base)))
    report = fsdpconv.check("ckpt", model=base, run=True)
    (finding,) = report.findings
    assert finding.severity in severities and report.run.parting_layer in finding.message


@pytest.mark.network
@pytest.mark.parametrize(
    ("name", "base"), [("openai-community/gpt2", "openai-community/gpt2"), (SMOL, SMOL), (f"{SMOL}-Instruct", SMOL)]
)
def test_sound_and_fine_tuned_models_raise_no_alarm(name, base):
    report = fsdpconv.check(download(name), model=download(base), prompt="What is the capital of France?")
    assert [finding for finding in report.findings if finding.kind == "loss"] == []
    assert report.run.loss < 3.5 and report.run.base_loss < 3.5 and 200 < report.run.tokens < 500
    assert "Paris" in report.run.continuation or name == base


def test_a_tokenizer_saved_by_transformers_5_serves_transformers_4(monkeypatch):
    def as_in_transformers_4(*_, **__):
        raise ValueError("Tokenizer class TokenizersBackend does not exist or is not currently imported.")

    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", as_in_transformers_4)
    report = fsdpconv.check(EXAMPLE / "checkpoint-100", model=EXAMPLE / "base-model", prompt="every")
    assert report.run.continuation == "shard is back in its place"
