"""Megatron Core's GPTModel, as its torch_dist format records it: every tensor whole, whatever the parallelism."""

import re

from fsdpconv.names.ops import Split, Unstack
from fsdpconv.names.rules import Rule, rule
from fsdpconv.names.trainer import (
    LLAMA_ENDS,
    Attention,
    SavedRun,
    Trainer,
    layers,
    modules,
    vocabulary,
    without_padding,
)
from fsdpconv.names.trainers.megatron_settings import stored_settings, validate_against_config

_EMBEDDING = "embedding.word_embeddings"
_DENSE = ("llama", "mistral", "qwen2", "qwen3")
_MIXTURES = ("mixtral", "qwen2_moe", "qwen3_moe", "deepseek_v3")
_USUAL_MLP = ("gate_proj", "up_proj", "down_proj")

# A norm is either a module of its own, or fused into the linear layer that follows it, as in Transformer Engine.
_NORMS = {
    "input_layernorm": ("input_layernorm.weight", "self_attention.linear_qkv.layer_norm_weight"),
    "post_attention_layernorm": ("pre_mlp_layernorm.weight", "mlp.linear_fc1.layer_norm_weight"),
}
_QK_NORMS = {f"self_attn.{x}_norm": (f"self_attention.{x}_layernorm.weight",) for x in "qk"}
_LATENT_NORMS = {
    f"self_attn.{x}_a_layernorm": (
        f"self_attention.{x}_layernorm.weight",
        f"self_attention.linear_{x}_up_proj.layer_norm_weight",
    )
    for x in ("q", "kv")
}
_LATENT = {
    "self_attention.linear_q_proj": "self_attn.q_proj",
    "self_attention.linear_q_down_proj": "self_attn.q_a_proj",
    "self_attention.linear_q_up_proj": "self_attn.q_b_proj",
    "self_attention.linear_kv_down_proj": "self_attn.kv_a_proj_with_mqa",
    "self_attention.linear_kv_up_proj": "self_attn.kv_b_proj",
}


def _rules(run: SavedRun) -> list[Rule]:
    validate_against_config(run)
    model_type = run.config.model_type
    is_latent = model_type == "deepseek_v3"
    norms = _NORMS | (_LATENT_NORMS if is_latent else _QK_NORMS)
    layer = [rule(name, f"{published}.weight") for published, names in norms.items() for name in names]
    layer += modules({"self_attention.linear_proj": "self_attn.o_proj"} | (_LATENT if is_latent else {}))
    if not is_latent:
        layer += Attention.of(run.config).fused("self_attention.linear_qkv", grouped=True)
    layer += _mlp("mlp", "mlp") + (_experts(model_type) if model_type in _MIXTURES else [])
    # Layers that are all alike are stacked along a first axis, under one name.
    stacked = [_unstacked(each.within("decoder.layers", "model.layers.{n}")) for each in layer]
    ends = vocabulary(run, (_EMBEDDING, "output_layer"), LLAMA_ENDS, without_padding(run, _EMBEDDING, always=True))
    return [*ends, *modules({"decoder.final_layernorm": "model.norm"}), *stacked, *layers("decoder.layers", layer)]


def _unstacked(each: Rule) -> Rule:
    return each._replace(ops=(Unstack(), *each.ops))


def _mlp(stored: str, published: str, names: tuple[str, str, str] = _USUAL_MLP) -> list[Rule]:
    """linear_fc1 is all of the gate's rows, and then all of up's."""
    rules = []
    for leaf in ("weight", "bias"):
        gate, up, down = (f"{published}.{name}.{leaf}" for name in names)
        rules += [rule(f"{stored}.linear_fc1.{leaf}", (gate, up), Split(0)), rule(f"{stored}.linear_fc2.{leaf}", down)]
    return rules


def _experts(model_type: str) -> list[Rule]:
    block, names = ("block_sparse_moe", ("w1", "w3", "w2")) if model_type == "mixtral" else ("mlp", _USUAL_MLP)
    rules = [rule("mlp.router.weight", f"{block}.gate.weight")]
    rules += map(_unstacked, _mlp("mlp.experts.experts", f"{block}.experts.{{expert}}", names))
    if model_type == "qwen2_moe":
        rules += _mlp("mlp.shared_experts", "mlp.shared_expert")
        rules.append(rule("mlp.shared_experts.gate_weight", "mlp.shared_expert_gate.weight"))
    if model_type == "deepseek_v3":
        rules += _mlp("mlp.shared_experts", "mlp.shared_experts")
        rules.append(rule("mlp.router.expert_bias", "mlp.gate.e_score_correction_bias"))
    return rules


MEGATRON = Trainer(
    "Megatron",
    re.compile(r"decoder\.layers\.(\d+\.)?self_attention\.linear_proj\.weight"),
    (*_DENSE, *_MIXTURES),
    _rules,
    ("output_layer.weight",),
    settings=stored_settings,
)
