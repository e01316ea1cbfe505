"""Published models, fetched from the Hub."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer

import fsdpconv
from scripts.try_quantized import losses
from tests.support.common import assert_same, load_strictly, on_gloo, read_folder
from tests.support.published import SMOL, download

pytestmark = pytest.mark.network


def test_smollm2_survives_sharding_and_a_training_step(cli):
    base, prompt = download(SMOL), "The capital of France is"
    ids = AutoTokenizer.from_pretrained(base)(prompt, return_tensors="pt").input_ids

    def train(rank):
        model, mesh = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32), init_device_mesh("cpu", (3,))
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        weights, moments = get_state_dict(model, optimizer)
        writer = dcp.FileSystemWriter("checkpoint-1", sync_files=False)
        dcp.save({"model": weights, "optimizer": moments}, storage_writer=writer)
        gathered = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
        if rank == 0:
            torch.save(gathered, "gathered.pt")

    on_gloo(3, train)
    assert (
        "warning" not in cli("to-safetensors", "checkpoint-1", "out", "--model", SMOL, "--max-shard-size", "200MB").err
    )

    expected = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    untrained = expected.model.norm.weight.detach().clone()
    expected.load_state_dict(torch.load("gathered.pt"))
    assert not torch.equal(expected.model.norm.weight, untrained)
    converted, tokenizer = load_strictly("out"), AutoTokenizer.from_pretrained("out")
    assert_same(converted.state_dict(), expected.state_dict())
    assert torch.equal(tokenizer(prompt, return_tensors="pt").input_ids, ids)
    with torch.no_grad():
        assert torch.equal(converted(ids).logits, expected(ids).logits)
    texts = [
        tokenizer.decode(model.generate(ids, max_new_tokens=8, do_sample=False)[0]) for model in (converted, expected)
    ]
    assert texts[0] == texts[1] != prompt


@pytest.mark.parametrize("name", [SMOL, "openai-community/gpt2", "google-bert/bert-base-uncased"])
def test_check_raises_no_false_alarm(name):
    report = fsdpconv.check(download(name))
    assert report.ok, report.findings
    assert not any("names and shapes" in item for item in report.not_checked)


def test_missing_tensors_come_from_the_hub_without_its_weights_being_downloaded(tmp_path, monkeypatch):
    published = read_folder(download(SMOL))
    torch.save({name: t for name, t in published.items() if name != "model.norm.weight"}, "partial.pt")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    fsdpconv.convert("partial.pt", "out", model=SMOL, fill_missing=True)
    assert_same(read_folder("out"), published)
    assert list(tmp_path.glob("cache/**/config.json")) and not list(tmp_path.glob("cache/**/*.safetensors"))


@pytest.mark.parametrize("name", ["FacebookAI/roberta-base", SMOL])
def test_fp8_keeps_the_loss(name):
    before, after = losses(name)
    assert before != after == pytest.approx(before, rel=0.03)
