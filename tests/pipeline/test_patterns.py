"""--include, --exclude, --rename and --keep-fp32, on stored and on published names."""

import pytest
import torch

import fsdpconv
from tests.support.common import assert_same, language_model, read_folder, save_dcp
from tests.support.families import FAMILIES, publish


@pytest.fixture
def llava():
    """Saves the model as `ckpt` and `republished`, and gives its published tensors."""
    model = FAMILIES["llava"]()
    save_dcp(model.state_dict())
    return publish(model)


def starting(tensors, *prefixes):
    return {name: tensor for name, tensor in tensors.items() if name.startswith(prefixes)}


def test_include_exclude_and_rename(cli):
    weights = {name: torch.rand(2) for name in ("a.0.w", "a.1.w", "a.1.b", "c.w")}
    torch.save(weights, "w.pt")
    cli(
        "to-safetensors",
        "w.pt",
        "out",
        "--include",
        "a.*",
        "--include",
        "typo",
        "--exclude",
        "*.b",
        "--rename",
        r"a\.(\d)=layer\1",
    )
    assert_same(read_folder("out"), {"layer0.w": weights["a.0.w"], "layer1.w": weights["a.1.w"]})
    assert "a.0.w and a.1.w" in cli("to-safetensors", "w.pt", "clash", "--rename", r"\d=x", status=1).err
    assert "no tensor" in cli("to-safetensors", "w.pt", "empty", "--include", "typo", status=1).err


def test_patterns_also_reach_the_published_names():
    model = FAMILIES["mixtral"]()
    published = publish(model)
    save_dcp(model.state_dict())
    found = fsdpconv.load_state_dict(
        "ckpt",
        model="published",
        include="*.0.block_sparse_moe.experts.2.*",
        rename="^.*experts=e",
        allow=["missing", "names"],
    )
    assert_same(
        found,
        {f"e.2.w{n}.weight": published[f"model.layers.0.block_sparse_moe.experts.2.w{n}.weight"] for n in (1, 2, 3)},
    )


@pytest.mark.parametrize("fill_missing", [False, True])
def test_an_exclusion_spares_the_tensor_that_is_renamed_in_its_place(fill_missing):
    model, head = language_model(), torch.rand(37, 16)
    model.save_pretrained("base")
    save_dcp(model.state_dict() | {"new_head.weight": head})
    options = {"exclude": "lm_head.*", "rename": "^new_head=lm_head", "fill_missing": fill_missing}
    fsdpconv.convert("ckpt", "out", model="base", **options)
    assert_same(read_folder("out"), model.state_dict() | {"lm_head.weight": head})


@pytest.mark.parametrize("fill_missing", [False, True])
@pytest.mark.parametrize("glob", ["vision_tower.*", "model.vision_tower.*"])
def test_an_exclusion_works_by_either_name_and_is_not_filled_in(glob, fill_missing, llava):
    found = fsdpconv.load_state_dict("ckpt", model="republished", exclude=glob, fill_missing=fill_missing)
    assert_same(found, starting(llava, "language_model.", "multi_modal_projector."))


def test_includes_by_stored_and_by_published_name_add_up(llava):
    include = ["model.language_model.*", "vision_tower.*", "visoin.*"]
    result = fsdpconv.convert("ckpt", "out", model="republished", include=include)
    assert_same(read_folder("out"), starting(llava, "language_model.model.", "vision_tower."))
    assert [warning for warning in result.warnings if "matches" in warning] == [
        "--include 'visoin.*' matches no tensor."
    ]


def test_a_mistyped_include_does_not_keep_a_rename_from_the_stored_names(llava):
    options = {"include": ["lm_head.*", "typo"], "rename": "^lm_head=head", "allow": "class"}
    found = fsdpconv.load_state_dict("ckpt", model="republished", **options)
    assert_same(found, {"head.weight": llava["language_model.lm_head.weight"]})


def test_patterns_that_match_nothing_are_each_warned_of():
    torch.save({"w": torch.ones(2)}, "w.pt")
    result = fsdpconv.to_torch("w.pt", "out.pt", exclude="a", rename="b=c", dtype="bf16", keep_fp32="d")
    assert [warning.split()[0] for warning in result.warnings] == ["--exclude", "--rename", "--keep-fp32"]


@pytest.mark.parametrize("glob", ["*.mlp.experts.down_proj", "*.w2.weight"])
def test_keep_fp32_works_by_either_name(glob):
    model = FAMILIES["mixtral"]()
    published = publish(model)
    save_dcp(model.state_dict())
    found = fsdpconv.load_state_dict("ckpt", model="published", dtype="bf16", keep_fp32=glob)
    assert_same(found, {name: t if name.endswith("w2.weight") else t.bfloat16() for name, t in published.items()})
