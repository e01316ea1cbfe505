"""Averages against torch's, in float64."""

import copy
import os

import peft
import pytest
import torch
from safetensors.torch import save_file

import fsdpconv
from fsdpconv.tensors import kernels
from tests.support.common import (
    assert_same,
    language_model,
    load_strictly,
    read_folder,
    save_config,
    save_dcp,
    snapshot,
)
from tests.support.zoo import small_model


def state(seed, dtype):
    generator = torch.Generator().manual_seed(seed)
    floats = {"a.weight": (700, 1001), "a.bias": (13,), "scale.weight": ()}
    values = {name: torch.randn(shape, generator=generator).to(dtype) for name, shape in floats.items()}
    return values | {"norm.num_batches_tracked": torch.tensor(seed)}


def save_three(dtypes):
    states = [state(seed, dtype) for seed, dtype in enumerate(dtypes)]
    save_dcp({"model": states[0]}, "a")
    torch.save(states[1], "b.pt")
    save_file(states[2], "c.safetensors")
    return states, ["a", "b.pt", "c.safetensors"]


def mean(states, weights, dtype):
    floats = [name for name, tensor in states[0].items() if tensor.is_floating_point()]
    sums = {name: sum(each[name].double() * w for each, w in zip(states, weights, strict=True)) for name in floats}
    return states[-1] | {name: (total / sum(weights)).to(dtype) for name, total in sums.items()}


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("weights", [None, [1, 0.3, 2]])
def test_formats_may_differ_and_the_mean_is_rounded_once(weights, dtype, native, monkeypatch):
    monkeypatch.setattr(kernels, "native", kernels.native if native else None)
    states, sources = save_three([dtype] * 3)
    fsdpconv.average(sources, "out", weights=weights)
    assert_same(read_folder("out"), mean(states, weights or [1, 1, 1], dtype))


@pytest.mark.parametrize(("asked", "result"), [(None, torch.float32), ("bf16", torch.bfloat16)])
def test_dtypes_may_differ(asked, result):
    states, sources = save_three([torch.float16, torch.float32, torch.bfloat16])
    fsdpconv.average(sources, "out", dtype=asked)
    assert_same(read_folder("out"), mean(states, [1, 1, 1], result))


def test_an_exponential_average_of_a_runs_last_steps_is_torchs(cli):
    models = [language_model(seed=seed, tie_word_embeddings=True) for seed in range(5)]
    save_config(models[0])
    for number, model in enumerate(models):
        save_dcp({"model": model.state_dict()}, f"run/checkpoint-{8 + number}")
    os.remove("run/checkpoint-12/.metadata")
    average = torch.optim.swa_utils.AveragedModel(
        copy.deepcopy(models[0]).double(), multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.7)
    )
    for model in models[1:4]:
        average.update_parameters(model.double())
    cli("average", "run", "out", "--last", 3, "--ema", 0.7, "--model", "base")
    torch.testing.assert_close(
        load_strictly("out").state_dict(), average.module.float().state_dict(), atol=0, rtol=2e-7
    )


def test_lora_is_merged_first():
    language_model().save_pretrained("base")
    merged = []
    for seed in (1, 2):
        torch.manual_seed(seed)
        model = peft.get_peft_model(
            language_model(), peft.LoraConfig(r=2, lora_alpha=2 * seed, init_lora_weights=False)
        )
        model.save_pretrained(f"adapter{seed}")
        merged.append(model.merge_and_unload().state_dict())
    fsdpconv.average(["base", "adapter1", "adapter2"], "out", model="base")
    expected = mean([language_model().state_dict(), *merged], [1, 1, 1], torch.float32)
    torch.testing.assert_close(read_folder("out"), expected, atol=1e-6, rtol=0)


def test_workers_give_the_same_files_and_refuse_other_weights():
    _, sources = save_three([torch.float32] * 3)
    fsdpconv.average(sources, "whole", max_shard_size=1000)
    fsdpconv.average(sources, "out", max_shard_size=1000, part="0/2")
    with pytest.raises(fsdpconv.OutputError, match="other options"):
        fsdpconv.average(sources, "out", max_shard_size=1000, part="1/2", weights="1,1,2")
    assert fsdpconv.average(sources, "out", max_shard_size=1000, part="1/2").complete
    assert snapshot("out") == snapshot("whole")


@pytest.mark.parametrize(
    ("change", "words"),
    [({"b.weight": torch.ones(2)}, "lacks b.weight"), ({"a.bias": torch.ones(14)}, r"a\.bias is float32 \[14\]")],
)
def test_other_names_or_shapes_are_refused(change, words):
    states, sources = save_three([torch.float32] * 3)
    torch.save(states[1] | change, "b.pt")
    with pytest.raises(fsdpconv.UnsupportedError, match=words):
        fsdpconv.average(sources, "out")


def test_a_flipped_bit_in_any_of_them_is_refused():
    _, sources = save_three([torch.float32] * 3)
    with open("b.pt", "r+b") as file:
        file.seek(100_000)
        file.write(b"flip")
    with pytest.raises(fsdpconv.DamagedError, match="CRC"):
        fsdpconv.average(sources, "out")


@pytest.mark.parametrize(
    "words",
    [
        "a out",
        "a b out --last 2",
        "a b out --weights 1",
        "a b out --ema 1",
        "a b out --ema 0.5 --weights 1,1",
        "a b out --lora keep",
    ],
)
def test_wrong_usage(words, cli):
    assert cli("average", *words.split(), status=2).err.startswith("error:")


@pytest.mark.parametrize("order", [["ckpt", "published"], ["published", "ckpt"]])
def test_a_tied_head_may_be_stored_in_one_checkpoint_and_not_in_another(order):
    first, second = (language_model(seed=seed, tie_word_embeddings=True) for seed in (1, 2))
    save_dcp({name: tensor.clone() for name, tensor in first.state_dict().items()})
    second.save_pretrained("published")
    fsdpconv.average(order, "out")
    mean = {name: (first.state_dict()[name].double() + each) / 2 for name, each in read_folder("published").items()}
    assert_same(read_folder("out"), {name: tensor.float() for name, tensor in mean.items()})


def test_a_t5_with_a_tied_head_and_one_without_are_refused():
    (model := small_model("T5ForConditionalGeneration")).save_pretrained("tied")
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight + 1)
    save_dcp(model.state_dict())
    fsdpconv.convert("ckpt", "untied", model="tied")
    with pytest.raises(fsdpconv.UnsupportedError, match="different scales"):
        fsdpconv.average(["tied", "untied"], "out")
