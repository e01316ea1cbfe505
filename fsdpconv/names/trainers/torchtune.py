"""torchtune's text models."""

from fsdpconv.names.ops import Join
from fsdpconv.names.rules import Rule, rule
from fsdpconv.names.trainer import LLAMA_ENDS, Attention, SavedRun, Trainer, layers, modules, vocabulary
from fsdpconv.regexes import regex

# Its RoPE rotates neighbouring rows together, except for the families that it has written one of their own for.
_PAIRED = ("llama", "mistral", "gemma", "gemma2")
_NORMS = {
    "sa_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    "attn.q_norm": "self_attn.q_norm",
    "attn.k_norm": "self_attn.k_norm",
}
# These follow what the model computes. Its exporter, in 0.6, has the two around the MLP the other way round.
_GEMMA2_NORMS = {
    "sa_scale": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "mlp_scale": "post_feedforward_layernorm",
}


def _rules(run: SavedRun) -> list[Rule]:
    model_type, attention = run.config.model_type, Attention.of(run.config)
    norms = _NORMS | _GEMMA2_NORMS if model_type == "gemma2" else _NORMS
    layer = [rule(f"{old}.scale", f"{new}.weight") for old, new in norms.items()]
    layer += modules({"attn.output_proj": "self_attn.o_proj", "mlp.w2": "mlp.down_proj"})
    projections = [f"attn.{letter}_proj" for letter in "qkv"]
    if model_type == "phi3":
        join = Join(0, (attention.heads // attention.groups, 1, 1))
        layer.append(rule((f"{name}.weight" for name in projections), "self_attn.qkv_proj.weight", join))
        layer.append(rule(("mlp.w1.weight", "mlp.w3.weight"), "mlp.gate_up_proj.weight", Join(0)))
    else:
        layer += attention.apart(projections, paired=model_type in _PAIRED)
        layer += modules({"mlp.w1": "mlp.gate_proj", "mlp.w3": "mlp.up_proj"})
    final_norms = [rule(name, "model.norm.weight") for name in ("norm.scale", "norm.rms_norm.scale")]
    return [*vocabulary(run, ("tok_embeddings", "output"), LLAMA_ENDS), *final_norms, *layers("layers", layer)]


TORCHTUNE = Trainer(
    "torchtune",
    regex(r"layers\.\d+\.(sa_norm\.scale|attn\.output_proj\.weight)"),
    (*_PAIRED, "phi3", "qwen2", "qwen3"),
    _rules,
    ("output.weight",),
)
