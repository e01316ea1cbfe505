"""Imitations of DeepSpeed's and Megatron's files, for sizes at which their engines do not run on a small machine."""

import argparse
import json
import warnings

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType

MOE = {
    "model_type": "qwen2_moe",
    "architectures": ["Qwen2MoeForCausalLM"],
    "vocab_size": 32000,
    "hidden_size": 2048,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "num_experts": 32,
    "moe_intermediate_size": 768,
    "shared_expert_intermediate_size": 768,
    "qkv_bias": False,
}


def moments_of(weights):
    return {"exp_avg": weights / 8, "exp_avg_sq": weights * weights}


def save_zero(out, shapes, whole, ranks, has_moments):
    """Stage 3. Every size here is a multiple of the number of ranks."""
    tag = out / "global_step1"
    tag.mkdir()
    (out / "latest").write_text(tag.name)
    listed = {name: torch.Size(shape) for name, shape in shapes.items()}
    for rank in range(ranks):
        flat = torch.cat([whole(name).flatten().chunk(ranks)[rank].clone() for name in shapes])
        optimizer = {"zero_stage": 3, "partition_count": ranks, "fp32_flat_groups": [flat]}
        if has_moments:
            state = {0: moments_of(flat) | {"step": torch.tensor(1.0)}}
            optimizer["optimizer_state_dict"] = {"state": state, "param_groups": [{"lr": 1e-5, "params": [0]}]}
        torch.save({"optimizer_state_dict": optimizer}, tag / f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")
        module = dict.fromkeys(shapes, torch.empty(0))
        model = {"module": module, "param_shapes": [listed], "buffer_names": [], "shared_params": {}}
        torch.save(model, tag / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt")


def moe_shapes(layers):
    hidden, inner = MOE["hidden_size"], MOE["moe_intermediate_size"]
    shapes = dict.fromkeys(("model.embed_tokens.weight", "lm_head.weight"), (MOE["vocab_size"], hidden))
    shapes["model.norm.weight"] = (hidden,)
    layer = {f"self_attn.{x}_proj": (hidden if x in "qo" else hidden // 8, hidden) for x in "qkvo"}
    layer |= {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
    layer |= {"mlp.gate": (MOE["num_experts"], hidden), "mlp.shared_expert_gate": (1, hidden)}
    for mlp in ("mlp.shared_expert", *(f"mlp.experts.{number}" for number in range(MOE["num_experts"]))):
        layer |= {f"{mlp}.gate_proj": (inner, hidden), f"{mlp}.up_proj": (inner, hidden)}
        layer[f"{mlp}.down_proj"] = (hidden, inner)
    return shapes | {f"model.layers.{n}.{name}.weight": shape for n in range(layers) for name, shape in layer.items()}


def _megatron_layer(get):
    """Each tensor with its place among the experts, its axis of tensor parallelism, and its number of shards."""

    def mlp(name, source, place):
        yield (
            f"{name}.linear_fc1.weight",
            place,
            torch.cat([get(f"{source}.gate_proj"), get(f"{source}.up_proj")]),
            0,
            4,
        )
        yield f"{name}.linear_fc2.weight", place, get(f"{source}.down_proj"), 1, 2

    groups = [get(f"self_attn.{x}_proj").unflatten(0, (MOE["num_key_value_heads"], -1)) for x in "qkv"]
    yield "self_attention.linear_qkv.weight", (), torch.cat(groups, 1).flatten(0, 1), 0, 2
    yield "self_attention.linear_proj.weight", (), get("self_attn.o_proj"), 1, 2
    yield "input_layernorm.weight", (), get("input_layernorm"), 0, 1
    yield "pre_mlp_layernorm.weight", (), get("post_attention_layernorm"), 0, 1
    yield "mlp.router.weight", (), get("mlp.gate"), 0, 1
    yield "mlp.shared_experts.gate_weight", (), get("mlp.shared_expert_gate"), 0, 1
    yield from mlp("mlp.shared_experts", "mlp.shared_expert", ())
    for number in range(MOE["num_experts"]):
        yield from mlp("mlp.experts.experts", f"mlp.experts.{number}", (number,))


def save_megatron(out, whole, layers):
    """Layers and experts are stacked, and each chunk is one of them, cut for a tensor parallelism of 2."""
    items, data = [], {}

    def add(name, place, stack, tensor, axis, count):
        for number, shard in enumerate(tensor.chunk(count, axis)):
            corner = torch.Size([*place, *(number * size * (at == axis) for at, size in enumerate(shard.shape))])
            chunk = ChunkStorageMetadata(corner, torch.Size([*[1] * len(place), *shard.shape]))
            described = TensorWriteData(chunk, TensorProperties(tensor.dtype), torch.Size([*stack, *tensor.shape]))
            items.append(WriteItem(MetadataIndex(name, corner), WriteItemType.SHARD, tensor_data=described))
            data[items[-1].index] = shard.clone(memory_format=torch.contiguous_format)

    add("embedding.word_embeddings.weight", (), (), whole("model.embed_tokens.weight"), 0, 2)
    add("output_layer.weight", (), (), whole("lm_head.weight"), 0, 2)
    add("decoder.final_layernorm.weight", (), (), whole("model.norm.weight"), 0, 1)
    for layer in range(layers):
        for name, place, *rest in _megatron_layer(
            lambda name, layer=layer: whole(f"model.layers.{layer}.{name}.weight")
        ):
            add(f"decoder.layers.{name}", (layer, *place), (layers, *[MOE["num_experts"]] * len(place)), *rest)

    class Planner(dcp.DefaultSavePlanner):
        def create_local_plan(self):
            return SavePlan(items)

        def resolve_data(self, item):
            return data[item.index]

    with warnings.catch_warnings(action="ignore"):
        dcp.save({}, checkpoint_id=out, planner=Planner(flatten_state_dict=False), no_dist=True)
    (out / "config.json").write_text(json.dumps(MOE | {"num_hidden_layers": layers}))


def save_megatron_ranks(out, whole, layers, slices=4, stages=2):
    """A Llama in the per-rank format, in which each rank has its rows of the gate and then those of up."""
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": 32000, "hidden_size": 2048}
    config |= {"intermediate_size": 5632, "num_attention_heads": 32, "num_key_value_heads": slices}
    (out / "config.json").write_text(json.dumps(config | {"num_hidden_layers": layers}))
    arguments = argparse.Namespace(tensor_model_parallel_size=slices, pipeline_model_parallel_size=stages)
    for stage in range(stages):
        ranks = [{} for _ in range(slices)]

        def add(name, sources, axis=None, ranks=ranks):
            tensors = [whole(f"{source}.weight") for source in sources]
            for rank, state in enumerate(ranks):
                state[name] = torch.cat([each if axis is None else each.chunk(slices, axis)[rank] for each in tensors])

        if stage == 0:
            add("embedding.word_embeddings.weight", ["model.embed_tokens"], 0)
        for own in range(layers // stages):
            layer, source = f"decoder.layers.{own}", f"model.layers.{stage * (layers // stages) + own}"
            add(f"{layer}.self_attention.linear_qkv.layer_norm_weight", [f"{source}.input_layernorm"])
            add(f"{layer}.self_attention.linear_qkv.weight", [f"{source}.self_attn.{x}_proj" for x in "qkv"], 0)
            add(f"{layer}.self_attention.linear_proj.weight", [f"{source}.self_attn.o_proj"], 1)
            add(f"{layer}.mlp.linear_fc1.layer_norm_weight", [f"{source}.post_attention_layernorm"])
            add(f"{layer}.mlp.linear_fc1.weight", [f"{source}.mlp.{x}_proj" for x in ("gate", "up")], 0)
            add(f"{layer}.mlp.linear_fc2.weight", [f"{source}.mlp.down_proj"], 1)
        if stage == stages - 1:
            add("decoder.final_layernorm.weight", ["model.norm"])
            add("output_layer.weight", ["lm_head"], 0)
        for rank, state in enumerate(ranks):
            (folder := out / f"mp_rank_{rank:02}_{stage:03}").mkdir()
            torch.save({"args": arguments, "iteration": 1, "model": state}, folder / "model_optim_rng.pt")
