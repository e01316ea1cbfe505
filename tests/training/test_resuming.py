"""A run that is saved in any way takes, from what to-dcp writes, the step that it would have taken."""

import copy
import os
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import ShardingStrategy, StateDictType, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

import fsdpconv
from tests.support.common import CASES, IDS, assert_same, language_model, load_without, on_gloo, save_config, save_dcp
from tests.support.families import FAMILIES
from tests.support.training import (
    adam,
    assert_goes_on,
    loss,
    read_dcp,
    resumed,
    step,
    trained,
    use_real_trainers,
    vectors_apart,
)

pytestmark = pytest.mark.filterwarnings("ignore")


def llama(**changes):
    """Its sizes are such that ranks have padding."""
    save_config(model := language_model(hidden_size=20, intermediate_size=23, **changes))
    os.mkdir("ckpt")
    return model


def move(source="ckpt", **options):
    report = fsdpconv.inspect(source, model="base", **options)
    assert report.optimizer.movable, report.optimizer.detail
    return fsdpconv.to_dcp(source, "out", model="base", **options)


def save_by_rank(model, optimizer):
    for kind, state in (("model", model.state_dict()), ("optim", optimizer.state_dict())):
        torch.save(state, f"ckpt/{kind}_world_size_{dist.get_world_size()}_rank_{dist.get_rank()}.pt")


def save_named(model, optimizer, **options):
    weights, state = get_state_dict(model, optimizer, options=StateDictOptions(**options))
    save_dcp({"app": {"model": weights, "optim": state}})


def save_apart(model, optimizer):
    weights, state = get_state_dict(model, optimizer)
    save_dcp({"model": weights}, "ckpt/pytorch_model_fsdp_0")
    save_dcp({"optimizer": state}, "ckpt/optimizer_0")


SAVES = {
    "rank files": save_by_rank,
    "dcp": save_named,
    "flattened": lambda *run: save_named(*run, flatten_optimizer_state_dict=True),
    "two folders": save_apart,
}


@pytest.mark.parametrize("save", SAVES)
def test_fsdp2(save):
    model = llama(tie_word_embeddings=True)

    def run(rank):
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=init_device_mesh("cpu", (3,)))
        SAVES[save](model, trained(model, vectors_apart))

    on_gloo(3, run)
    said = " ".join(move().notes)
    assert "0: 15 tensors" in said and "1: 5 tensors" in said and "lr=0.05, weight_decay=0.0" in said
    assert_goes_on(model, trained(model, vectors_apart), vectors_apart)


def save_with_names(model, optimizer):
    state = {"model": model.state_dict(), "optimizer": FSDP.optim_state_dict(model, optimizer)}
    torch.save(state, f"ckpt/rank{dist.get_rank()}.pt")


FSDP1 = {
    "flat": (3, StateDictType.LOCAL_STATE_DICT, save_by_rank),
    "named weights, flat moments": (3, StateDictType.SHARDED_STATE_DICT, save_by_rank),
    "hybrid": (4, StateDictType.SHARDED_STATE_DICT, save_by_rank),
    "named moments": (2, StateDictType.SHARDED_STATE_DICT, save_with_names),
}


@pytest.mark.parametrize("case", FSDP1)
def test_fsdp1(case):
    model, (world, kind, save) = llama(tie_word_embeddings=case != "flat"), FSDP1[case]

    def run(rank):
        options = {
            "auto_wrap_policy": ModuleWrapPolicy({type(model.model.layers[0])}),
            "device_id": torch.device("cpu"),
        }
        if case == "hybrid":
            mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
            options |= {"device_mesh": mesh, "sharding_strategy": ShardingStrategy.HYBRID_SHARD}
        wrapped = FSDP(model, **options)
        optimizer = trained(wrapped)
        with FSDP.state_dict_type(wrapped, kind):
            save(wrapped, optimizer)

    on_gloo(world, run)
    move()
    assert_goes_on(model, trained(model))


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_zero(stage):
    model = llama(tie_word_embeddings=True)
    model.model.layers[0].mlp.requires_grad_(False)

    def run(rank):
        use_real_trainers()
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="3", LOCAL_WORLD_SIZE="3")
        import deepspeed

        sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # It would have to be compiled.
        type(deepspeed.get_accelerator()).device_count = lambda _: 3
        zero = {"stage": stage, "sub_group_size": 400, "reduce_bucket_size": 9000, "allgather_bucket_size": 9000}
        settings = {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 0.0, "zero_optimization": zero}
        engine = deepspeed.initialize(model=model, optimizer=adam(model, vectors_apart), config=settings)[0]
        for number in (0, 1):
            engine.backward(loss(engine, number))
            engine.step()
        engine.save_checkpoint("ckpt")

    on_gloo(3, run)
    assert "frozen or tied: model.layers.0.mlp.gate_proj.weight" in " ".join(move().notes)
    assert_goes_on(model, trained(model, vectors_apart), vectors_apart)


@pytest.mark.parametrize("family", ["gpt_neox", "mixtral", "deepseek_v3", "llava"])
@pytest.mark.parametrize("is_published", [False, True])
def test_models_whose_published_names_differ(family, is_published):
    """The Trainer on one device saves with save_pretrained, which renames, cuts and sorts."""
    optimizer = trained(model := FAMILIES[family]())
    save_config(model)
    if is_published:
        model.save_pretrained("ckpt")
        torch.save(optimizer.state_dict(), "ckpt/optimizer.pt")
    else:
        torch.save({"state_dict": model.state_dict(), "optimizer_states": [optimizer.state_dict()]}, "ckpt")
    move()
    assert_goes_on(model, optimizer)


def test_a_parameter_that_has_had_no_gradient_gets_zeros():
    optimizer = trained(model := FAMILIES["llava"]())
    save_config(model)
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "ckpt")
    move()
    tower = {name: tensor for name, tensor in read_dcp("out").items() if name.startswith("optimizer.state.model.vis")}
    assert tower and not any(tensor.any() for tensor in tower.values())


def test_moments_follow_the_rows_of_a_trainers_own_names():
    """Meta's code pairs the rows of q and k otherwise."""
    optimizer = trained(model := llama())
    renames = {"model.embed_tokens": "tok_embeddings", "model.": "", "lm_head": "output", "self_attn.": "attention.w"}
    renames |= {"mlp.gate": "feed_forward.w1", "mlp.down": "feed_forward.w2", "mlp.up": "feed_forward.w3", "_proj": ""}
    renames |= {"input_layernorm": "attention_norm", "post_attention_layernorm": "ffn_norm"}

    def as_meta(name, tensor):
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            tensor = tensor.unflatten(0, (-1, 2, 2)).transpose(1, 2).flatten(0, 2)
        for old, new in renames.items():
            name = name.replace(old, new)
        return name, tensor

    state = copy.deepcopy(optimizer.state_dict())
    for name, own in zip(model.state_dict(), state["state"].values(), strict=True):
        own |= {field: as_meta(name, own[field])[1] for field in ("exp_avg", "exp_avg_sq")}
    weights = dict(as_meta(*entry) for entry in model.state_dict().items())
    torch.save({"model": weights, "optimizer": state}, "ckpt/consolidated.00.pth")
    move()
    assert_goes_on(model, optimizer)


def test_names_in_the_groups_settle_any_order():
    model = llama()
    optimizer = torch.optim.AdamW(list(model.named_parameters())[::-1], lr=torch.tensor(0.02), amsgrad=True)
    step(model, optimizer, 0, 1)
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "ckpt/last.pt")
    move()
    assert_goes_on(model, optimizer, amsgrad=True)


@pytest.mark.parametrize(("own", "other"), [(20, 30), ("step020", "step200"), ("best", "last")])
def test_each_step_in_a_folder_has_its_own_optimizer(own, other):
    optimizer = trained(model := llama())
    later = language_model(hidden_size=20, intermediate_size=23, seed=4)
    for label, (weights, state) in {own: (model, optimizer), other: (later, trained(later))}.items():
        torch.save(weights.state_dict(), f"ckpt/model_{label}.pt")
        torch.save(state.state_dict(), f"ckpt/optimizer_{label}.pt")
    move(f"ckpt/model_{own}.pt")
    assert_goes_on(model, optimizer)


@pytest.mark.parametrize("name", ["optimizer", "optimizer.state", "model.pt.optim", "optim/state.pt"])
def test_an_optimizers_file_may_have_any_ending(name):
    optimizer = trained(model := llama())
    Path("ckpt", name).parent.mkdir(exist_ok=True)
    torch.save(model.state_dict(), "ckpt/model.pt")
    torch.save(optimizer.state_dict(), f"ckpt/{name}")
    move("ckpt/model.pt")
    assert_goes_on(model, optimizer)


def test_safetensors_under_their_stored_names():
    optimizer = trained(model := llama(tie_word_embeddings=True))
    model.save_pretrained("ckpt")
    torch.save(optimizer.state_dict(), "ckpt/optimizer.pt")
    move(names="stored")
    assert_goes_on(model, optimizer)


def test_a_cast_and_a_selection_leave_the_moments_as_they_were():
    optimizer = trained(model := llama())
    save_named(model, optimizer)
    move(dtype="bf16", exclude=["lm_head.*"])
    found = read_dcp("out")
    assert not any("lm_head" in name for name in found) and found["model.model.norm.weight"].dtype is torch.bfloat16
    assert torch.equal(
        found["optimizer.state.model.norm.weight.exp_avg"], optimizer.state[model.model.norm.weight]["exp_avg"]
    )


def test_a_model_of_ones_own_keeps_its_names_and_buffers():
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 3))
    optimizer = adam(model)
    model(torch.rand(4, 3)).sum().backward()
    optimizer.step()
    torch.save({"net": model.state_dict(), "opt": optimizer.state_dict()}, "ckpt.pt")
    fsdpconv.to_dcp("ckpt.pt", "out")
    other, its_optimizer = resumed(model)
    assert_same(other.state_dict(), model.state_dict())
    torch.testing.assert_close(its_optimizer.state_dict()["state"], optimizer.state_dict()["state"], atol=0, rtol=0)


def test_accelerate_gets_the_files_of_the_step_and_no_others():
    settings = {"max_steps": 3, "save_steps": 2, "weight_decay": 0.1, "use_cpu": True, "disable_tqdm": True}
    data = [{"input_ids": IDS[0], "labels": IDS[0]}] * 8
    transformers.Trainer(llama(), transformers.TrainingArguments("run", **settings), train_dataset=data).train()
    torch.save({"count": 3}, "run/checkpoint-2/custom_checkpoint_0.pkl")
    result = fsdpconv.to_dcp("run", "out", for_="accelerate", step=2)
    assert "resume_from_checkpoint" in result.verdict
    for name in ("trainer_state.json", "scheduler.pt", "custom_checkpoint_0.pkl"):
        assert Path("out", name).read_bytes() == Path("run/checkpoint-2", name).read_bytes()
    assert {"optimizer_0", "pytorch_model_fsdp_0"} < set(os.listdir("out")) and not list(Path("out").glob("*.bin"))
    os.remove("run/checkpoint-2/scheduler.pt")
    result = fsdpconv.to_dcp("run", "out", for_="accelerate", step=2, overwrite=True)
    assert "skips the optimizer" in result.warnings[-1] and not Path("out/scheduler.pt").exists()


def test_the_trainers_empty_group_is_put_back(copy_case):
    copy_case("zero-2-fp32-buffers")
    for path in Path("ckpt").rglob("*optim_states.pt"):  # As if the second group had been empty, and so been dropped.
        saved = load_without("deepspeed", path)
        groups = saved["optimizer_state_dict"]["base_optimizer_state"]["param_groups"]
        groups[:] = [groups[0] | {"params": [0, 1]}]
        keep = ("base_optimizer_state", "single_partition_of_fp32_groups", "partition_count", "group_paddings")
        torch.save({"optimizer_state_dict": {key: saved["optimizer_state_dict"][key] for key in keep}}, path)
    os.rename("ckpt", "checkpoint-1")
    Path("checkpoint-1/trainer_state.json").write_text("{}")
    one, two = (torch.optim.SGD([{"params": [torch.ones(1)]} for _ in range(count)], 0.1) for count in (1, 2))
    torch.save(transformers.get_linear_schedule_with_warmup(one, 0, 10).state_dict(), "checkpoint-1/scheduler.pt")
    fsdpconv.to_dcp("checkpoint-1", "out", for_="accelerate", model="model")
    dcp.load(state := {"optimizer": {"param_groups": None}}, checkpoint_id="out/optimizer_0", no_dist=True)
    assert [len(group["params"]) for group in state["optimizer"]["param_groups"]] == [13, 0]
    (schedule := transformers.get_linear_schedule_with_warmup(two, 0, 10)).load_state_dict(
        torch.load("out/scheduler.pt")
    )
    schedule.step()
    assert schedule.get_last_lr() == pytest.approx([0.09, 0.09])


def test_the_trainers_lora_run_keeps_the_names_that_its_optimizer_has():
    step = CASES / "dcp-trainer-lora-adapter/ckpt/checkpoint-1"
    fsdpconv.to_dcp(step, "out", for_="accelerate", lora="keep")
    for folder in ("pytorch_model_fsdp_0", "optimizer_0"):
        assert_same(read_dcp(f"out/{folder}"), read_dcp(step / folder))
