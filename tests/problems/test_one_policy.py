"""Every command gives a checkpoint the same codes, and each refusal has a way past it."""

import json
import re
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import save_file

import fsdpconv
from fsdpconv.codes import Code, Level
from tests.advice.scenario import computes_as
from tests.problems.cases import BROKEN, encoder, publish, tokenizer, without
from tests.support.common import ROOT, edit_json, language_model, read_folder, save_dcp, snapshot

pytestmark = pytest.mark.filterwarnings("ignore")
_OF_ASSETS = ("vocabulary", "chat", "side-file", "missing-code", "link")


def read_lazily(**options):
    with fsdpconv.open_checkpoint("ckpt", **options) as checkpoint:
        return [handle.to_torch() for handle in checkpoint.values()]


def outcomes(**options):
    """The codes that each command refuses with."""
    calls = {
        "inspect": lambda: fsdpconv.inspect("ckpt", **options).codes,
        "check": lambda: fsdpconv.check("ckpt", **options).codes,
        "dry run": lambda: fsdpconv.convert("ckpt", "out", dry_run=True, **options) and [],
        "push": lambda: fsdpconv.push("ckpt", "me/model", dry_run=True, **options) and [],
        "to_torch": lambda: fsdpconv.to_torch("ckpt", "out.pt", **options) and [],
        "load_state_dict": lambda: fsdpconv.load_state_dict("ckpt", **options) and [],
        "open_checkpoint": lambda: read_lazily(**options) and [],
        "convert": lambda: fsdpconv.convert("ckpt", "out", **options) and [],
    }
    found = {}
    for command, call in calls.items():
        try:
            found[command] = call()[:1]
        except fsdpconv.Error as error:
            found[command] = [error.code]
    return found


@pytest.fixture(params=BROKEN)
def case(request):
    case = BROKEN[request.param]()
    return case._replace(options={"model": "base"} | (case.options or {}))


@pytest.mark.parametrize("strict", [False, True])
def test_every_command_gives_the_same_code(case, strict, request):
    found = outcomes(**case.options, strict=strict)
    # These read no weights, and those write no tokenizer.
    blind = ("inspect", "dry run", "push") if case.takes_values else ()
    blind += ("to_torch", "load_state_dict", "open_checkpoint") if case.code in _OF_ASSETS else ()
    # One tensor at a time does not show what only several do together.
    if request.node.callspec.params["case"] in ("an_adapter_for_other_weights", "only_rank_0s_experts"):
        blind += ("open_checkpoint",)
    assert {command for command in found if found[command] != [case.code]} <= set(blind), found
    assert all(codes in ([], [case.code]) for codes in found.values()), found
    assert not Path("out").exists()


def test_the_remedy_gives_the_right_model_and_allow_gives_a_warning(case):
    older = snapshot(publish(language_model(seed=3), "older") and "older")
    with pytest.raises(fsdpconv.Error, match=f"--allow {case.code}") as refusal:
        fsdpconv.convert("ckpt", "older", overwrite=True, **case.options)
    assert snapshot("older") == older
    allowed = fsdpconv.convert("ckpt", "allowed", allow=case.code, **case.options)
    assert any(warning in str(refusal.value) for warning in allowed.warnings)
    assert Code(case.code).loads or allowed.loads is False
    if case.remedy:
        assert any(f"--{option.replace('_', '-')}" in str(refusal.value) for option in case.remedy)
        assert fsdpconv.convert("ckpt", "out", **case.options | case.remedy).loads is not False
        case.judge()


def test_allow_excuses_only_its_own_problem(cli):
    state = without(publish(language_model()), ".layers.1.")
    state["model.norm.weight"][0] = torch.nan
    save_dcp(state)
    words = ("to-safetensors", "ckpt", "out", "--model", "base", "--json", "--allow", "missing")
    assert json.loads(cli(*words, status=1).out)["error"]["code"] == "non-finite"
    for code in ("crc", "no-such-code"):
        assert "non-finite, " in cli(*words, "--allow", code, status=2).err
    assert json.loads(cli(*words, "--allow", "non-finite", "--strict").out)["loads"] is False


def test_strict_refuses_a_warning_in_every_command_unless_it_is_allowed():
    state = publish(language_model()).state_dict()
    save_dcp(state | {"v_head.weight": torch.ones(1, 16)})
    assert set(map(tuple, outcomes(model="base", strict=True).values())) == {("outside-model",)}
    assert not any(outcomes(model="base", strict=True, allow=["outside-model"]).values())


@pytest.mark.parametrize(
    ("options", "loads"),
    [
        ({"model": "base"}, True),
        ({"model": "base", "key": "model"}, True),
        ({"model": "base", "exclude": "lm_head.*"}, False),
        ({"model": "base", "key": "model.model.layers"}, False),
        ({"model": "base", "rename": "mlp=ffn", "names": "stored"}, False),
        ({}, None),
    ],
)
def test_loads_is_the_same_in_every_result(options, loads):
    save_dcp({"model": publish(language_model()).state_dict()})
    results = [
        fsdpconv.inspect("ckpt", **options),
        fsdpconv.check("ckpt", **options),
        fsdpconv.push("ckpt", "me/model", dry_run=True, **options),
        fsdpconv.to_torch("ckpt", "out.pt", **options),
        fsdpconv.convert("ckpt", "out", **options),
    ]
    assert [result.loads for result in results] == [loads] * len(results)
    assert results[0].ok and results[1].ok


@pytest.mark.parametrize("selection", [{"include": "model.layers.0.*"}, {"exclude": "model.layers.1.*"}])
def test_what_a_selection_leaves_out_need_not_be_there(selection):
    save_dcp(without(publish(language_model()), ".layers.1."))
    assert not any(outcomes(model="base", **selection).values())
    assert "model.layers.0.mlp.up_proj.weight" in read_folder("out")


def with_retired_buffers(model):
    buffers = {"rotary_emb.inv_freq": torch.ones(2), "causal_mask": torch.full((4, 4), -torch.inf).triu(1)}
    return model.state_dict() | {f"model.layers.0.self_attn.{name}": buffer for name, buffer in buffers.items()}


def with_a_prediction_layer(model):
    edit_json("base/config.json", num_nextn_predict_layers=1)
    return model.state_dict() | {"model.layers.2.eh_proj.weight": torch.rand(16, 32)}


def with_fewer_spare_rows(model):
    model.resize_token_embeddings(32)
    return model.state_dict()


def with_padded_spare_rows(model):
    tokenizer(27).save_pretrained("base")
    return with_fewer_spare_rows(model)


def with_a_weight_of_zeros(model):
    model.model.layers[1].mlp.down_proj.weight.data.zero_()
    return model.state_dict()


@pytest.mark.parametrize(
    "train",
    [
        with_retired_buffers,
        with_a_prediction_layer,
        with_fewer_spare_rows,
        with_padded_spare_rows,
        with_a_weight_of_zeros,
    ],
)
def test_a_sound_model_gets_no_warning(train):
    model = publish(language_model(), tokens=32)
    save_dcp(train(model))
    assert not any(outcomes(model="base", strict=True).values())
    opened = type(model).from_pretrained("out")
    assert all(torch.equal(tensor, opened.state_dict()[name]) for name, tensor in model.state_dict().items())


def test_a_pooler_may_be_left_over_or_absent():
    bare, masked = encoder("RobertaModel"), publish(encoder("RobertaForMaskedLM"))
    pooler = {f"roberta.{name}": tensor for name, tensor in bare.state_dict().items() if "pooler" in name}
    save_dcp(masked.state_dict() | pooler)
    assert fsdpconv.convert("ckpt", "masked", model="base").loads
    save_dcp(without(publish(bare, "bare"), "pooler"), "no-pooler")
    assert fsdpconv.convert("no-pooler", "out", model="bare").loads is False


def test_nan_outside_the_model_or_without_a_config_is_only_warned_of():
    model = publish(language_model())
    save_dcp(model.state_dict() | {"v_head.summary.weight": torch.full((1, 16), torch.nan)})
    assert not any(outcomes(model="base").values())
    assert "NaN" in fsdpconv.convert("ckpt", "unchecked").warnings[-1]


def test_the_runs_tokenizer_settings_are_kept_where_it_saved_no_vocabulary():
    save_dcp((model := publish(language_model())).state_dict())
    tokenizer(eos_token="w9").save_pretrained("ckpt")
    Path("ckpt/tokenizer.json").unlink()
    assert fsdpconv.convert("ckpt", "out", model="base").warnings == []
    computes_as(model)()
    assert type(tokenizer()).from_pretrained("out").eos_token_id == 9


def test_the_manual_lists_each_code_under_its_level():
    page = (ROOT / "docs/troubleshooting.md").read_text()
    headings = {"Refused unless allowed": Level.WRONG, "Warnings": Level.WARNING, "Always refused": Level.FATAL}
    for heading, level in headings.items():
        section = page.partition(f"### {heading}\n")[2].partition("\n#")[0]
        listed = re.findall(r"`([a-z-]+)`", " ".join(re.findall(r"^\|([^|]*)\|", section, re.MULTILINE)))
        assert sorted(listed) == sorted(code for code in Code if code.level is level)


def test_each_code_is_in_use():
    source = "".join(path.read_text() for path in (ROOT / "fsdpconv").rglob("*.py") if path.name != "problems.py")
    assert [code for code in Code if not re.search(rf"Code\.{code.name}\b", source)] == []


@pytest.mark.parametrize("form", ["compiled", "peft"])
def test_a_folder_that_loads_only_once_it_is_converted_is_not_pushed_as_it_is(form):
    model = publish(language_model(), "folder")
    if form == "peft":
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
        model.peft_config["default"].save_pretrained("folder")
    prefix = "_orig_mod." if form == "compiled" else ""
    save_file({prefix + name: t for name, t in model.state_dict().items()}, "folder/model.safetensors")
    with pytest.raises(fsdpconv.Error) as refusal:
        fsdpconv.push("folder", "me/model", dry_run=True)
    assert refusal.value.code == "unconverted"
