"""Equal-sized parameters swap without a trace, so the order needs evidence."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import StateDictType

import fsdpconv
from tests.support.common import (
    assert_matches_case,
    assert_same,
    edit_json,
    language_model,
    on_gloo,
    randomize,
    read_folder,
    read_json,
    save_config,
    save_dcp,
)

OLD_LLAMA = "flat-20-llama-428-order-dcp"


def save_flat(model, **options):
    """Into ranks/, which keeps the state dict's _metadata, and into dcp/, which drops it."""

    def work(rank):
        wrapped = FSDP(model, device_id=torch.device("cpu"), **options)
        with FSDP.state_dict_type(wrapped, StateDictType.LOCAL_STATE_DICT):
            torch.save(wrapped.state_dict(), f"ranks/rank{rank}.pt")
            save_dcp(wrapped.state_dict(), "dcp")

    os.mkdir("ranks")
    save_config(model)
    on_gloo(2, work)


def register_last(module, *names):
    for name in names:
        module._modules[name] = module._modules.pop(name)


def test_an_old_stamp_picks_llamas_old_order_only_in_the_runs_own_config(copy_case, cli):
    copy_case(OLD_LLAMA)
    assert "gate_proj, down_proj, up_proj" in cli("to-safetensors", "ckpt", "out", "--model", "model", status=1).err
    shutil.copy("model/config.json", "ckpt")
    cli("to-safetensors", "ckpt", "out")
    assert_matches_case("out", OLD_LLAMA)


@pytest.mark.parametrize("stamp", ["4.40.0", "4.31.0.dev0", None])
def test_an_uncertain_order_is_refused_and_a_corrected_layout_gives_it(stamp, copy_case, cli):
    copy_case(OLD_LLAMA)
    edit_json("model/config.json", transformers_version=stamp)
    assert "--layout" in cli("to-safetensors", "ckpt", "out", "--model", "model", status=1).err
    cli("inspect", "ckpt", "--model", "model", "--save-layout", "layout.json")
    layout = read_json("layout.json")
    rows = layout["tensors"]
    for index in [n for n, row in enumerate(rows) if "up_proj" in row["name"]]:
        rows[index], rows[index + 1] = rows[index + 1], rows[index]
    Path("layout.json").write_bytes(b"\xef\xbb\xbf" + json.dumps(layout, indent=1).replace("\n", "\r\n").encode())
    cli("to-safetensors", "ckpt", "out", "--model", "model", "--layout", "layout.json")
    assert_matches_case("out", OLD_LLAMA)
    assert "corrections" in cli("inspect", "ckpt", "--model", "model", "--save-layout", "layout.json", status=1).err


def test_the_checkpoints_evidence_beats_a_wrong_stamp(copy_case):
    copy_case("flat-20-llama-428-order")
    edit_json("ckpt/config.json", transformers_version="4.40.0")
    assert "_metadata" in fsdpconv.convert("ckpt", "out").notes[0]
    assert_matches_case("out", "flat-20-llama-428-order")


def test_use_orig_params_names_give_the_order_in_dcp():
    model = language_model()
    for layer in model.model.layers:
        register_last(layer.self_attn, "k_proj")
    save_flat(model, use_orig_params=True)
    assert_same(fsdpconv.load_state_dict("dcp", model="base"), model.state_dict())


def test_gemma2_as_transformers_446_ordered_it():
    model = language_model("gemma2")
    for layer in model.model.layers:
        register_last(layer, "post_attention_layernorm")
    save_flat(model)
    assert_same(fsdpconv.load_state_dict("ranks", model="base"), model.state_dict())
    edit_json("base/config.json", transformers_version="4.46.3")
    assert_same(fsdpconv.load_state_dict("dcp", model="base", allow="flat-order"), model.state_dict())
    edit_json("base/config.json", transformers_version="4.42.0")  # The published one, which any later run may use.
    with pytest.raises(fsdpconv.AmbiguousError, match="Gemma 2"):
        fsdpconv.load_state_dict("dcp", model="base")


def test_roberta_as_transformers_4_ordered_it():
    sizes = {
        "vocab_size": 9,
        "hidden_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 6,
    }
    model = randomize(transformers.RobertaForMaskedLM(transformers.RobertaConfig(**sizes, max_position_embeddings=7)))
    register_last(model.roberta.embeddings, "position_embeddings", "token_type_embeddings", "LayerNorm")
    save_flat(model)
    edit_json("base/config.json", transformers_version="4.40.0")
    with pytest.raises(fsdpconv.AmbiguousError, match="roberta"):
        fsdpconv.load_state_dict("dcp", model="base")
    os.rename("base/config.json", "dcp/config.json")  # Beside the checkpoint, the stamp is the training run's.
    assert_same(fsdpconv.load_state_dict("dcp"), model.state_dict())


def test_mixtral_with_the_separate_experts_of_transformers_4():
    """Its total equals that of the fused experts which transformers 5 builds."""
    model = language_model("mixtral", num_local_experts=3)
    model.save_pretrained("published")
    published = read_folder("published")
    for number, layer in enumerate(model.model.layers):
        del layer.mlp
        experts = [torch.nn.ModuleDict({name: torch.nn.Module() for name in ("w1", "w2", "w3")}) for _ in range(3)]
        layer.block_sparse_moe = torch.nn.ModuleDict(
            {"gate": torch.nn.Module(), "experts": torch.nn.ModuleList(experts)}
        )
        for name, module in layer.block_sparse_moe.named_modules():
            if (key := f"model.layers.{number}.block_sparse_moe.{name}.weight") in published:
                module.weight = torch.nn.Parameter(published[key].clone())
        register_last(layer, "input_layernorm", "post_attention_layernorm")
    save_flat(model)
    edit_json("base/config.json", transformers_version="4.40.0")
    assert_same(fsdpconv.load_state_dict("ranks", model="base"), published)
    with pytest.raises(fsdpconv.AmbiguousError, match="mixtral"):
        fsdpconv.load_state_dict("dcp", model="base")


def test_without_a_layout_inspect_lists_the_units(copy_case, cli):
    copy_case("flat-111-gpt2-tied")
    report = json.loads(cli("inspect", "ckpt", "--json").out)
    assert [(unit["path"], unit["shards"]) for unit in report["units"]] == [
        ("", 5),
        ("transformer.h.0", 5),
        ("transformer.h.1", 5),
    ]


def test_a_lost_middle_slice_is_named(copy_case):
    copy_case("flat-111-12ranks")
    os.remove("ckpt/model_rank10.pt")
    with pytest.raises(fsdpconv.DamagedError, match="rank 10 missing"):
        fsdpconv.load_state_dict("ckpt", layout="model/model.py:build")


def test_layouts_that_cannot_serve_are_refused(copy_case, cli):
    copy_case("flat-111-world1")
    save_file({"w": torch.ones(1)}, "sorted.safetensors")
    Path("future.json").write_text('{"version": 2, "tensors": []}')
    Path("typo.json").write_text('{"version": 1, "tensors": [{"name": "w", "shape": [1], "tied": "v"}]}')
    wrong = {
        "sorted.safetensors": "order",
        "future.json": "Upgrade",
        "typo.json": "'tied'",
        "model/model.py:nope": "no nope",
    }
    for layout, word in wrong.items():
        assert word in cli("to-safetensors", "ckpt", "out", "--layout", layout, status=1).err


def test_a_factory_can_be_named_by_its_module(copy_case):
    copy_case("flat-111-world1")
    os.rename("model/model.py", "my_speech_model.py")
    fsdpconv.convert("ckpt", "out", layout="my_speech_model:build")
    assert_matches_case("out", "flat-111-world1")


def test_a_version_1_layout_still_opens():
    torch.save({"flat_param": torch.arange(4.0), "count": torch.tensor(7)}, "flat.pt")
    Path("layout.json").write_text(
        '{"version": 1, "tensors": [{"name": "a", "shape": [1, 3]}, {"name": "count", "shape": [], "buffer": true},'
        '{"name": "b", "shape": [1, 3], "tied_to": "a"}, {"name": "c", "shape": []}]}'
    )
    row = torch.arange(3.0)[None]
    expected = {"a": row, "b": row, "c": torch.tensor(3.0), "count": torch.tensor(7)}
    assert_same(fsdpconv.load_state_dict("flat.pt", layout="layout.json"), expected)


def test_phi_from_before_its_projections_were_separate_is_refused():
    save_flat(language_model("phi"))
    edit_json("base/config.json", transformers_version="4.36.0")
    with pytest.raises(fsdpconv.AmbiguousError, match="Phi"):
        fsdpconv.convert("dcp", "out", model="base")


def test_a_model_with_other_modules_converts_with_a_layout():
    model = language_model()
    mlp = model.model.layers[0].mlp
    mlp.widening = mlp._modules.pop("up_proj")
    save_flat(model)
    with pytest.raises(fsdpconv.Error, match=r"other modules.*--layout"):
        fsdpconv.load_state_dict("ranks", model="base")
    torch.save(model.state_dict(), "reference.pt")
    assert_same(fsdpconv.load_state_dict("ranks", layout="reference.pt"), model.state_dict())


def test_a_layout_replaces_transformers(copy_case, monkeypatch):
    copy_case(case := "flat-111-gpt2-tied")
    fsdpconv.inspect("ckpt", model="model", save_layout="layout.json")
    monkeypatch.setitem(sys.modules, "transformers", None)
    fsdpconv.convert("ckpt", "out", model="model", layout="layout.json")
    assert_matches_case("out", case)
