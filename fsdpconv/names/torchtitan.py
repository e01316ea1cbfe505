"""torchtitan's Llama 3 and Qwen3, in the spellings of its releases from 0.1 to 0.4."""

import re
from collections.abc import Iterable

from fsdpconv.errors import DamagedError, UnsupportedError
from fsdpconv.model.config import Config
from fsdpconv.names.naming import Naming, as_spelled_in
from fsdpconv.names.ops import Expect, Fold, Permute, Split, Unstack
from fsdpconv.names.rules import Rule, rule
from fsdpconv.tensors.lazy import LazyTensor

_NAME = "torchtitan"
_MODEL_TYPES = ("llama", "qwen3", "qwen3_moe")
_SIGN = re.compile(r"tok_embeddings\.weight|layers\.\d+\.attention\.(wo|wq|qkv_linear\.\w+)\.weight")
_RECOMPUTED = re.compile(r"freqs_cis|rope_cache|layers\.\d+\.(moe|feed_forward)\.(router\.)?tokens_per_expert(_E)?")
_EXPERT_BIAS = re.compile(r"layers\.\d+\.(moe|feed_forward)\.(router\.)?expert_bias(_E)?")

_TOP = [
    rule("tok_embeddings.weight", "model.embed_tokens.weight"),
    rule("norm.weight", "model.norm.weight"),
    rule("output.weight", "lm_head.weight"),
    rule("lm_head.weight", "lm_head.weight"),
]
_LAYER = [
    rule("attention.wo.weight", "self_attn.o_proj.weight"),
    rule("feed_forward.w1.weight", "mlp.gate_proj.weight"),
    rule("feed_forward.w3.weight", "mlp.up_proj.weight"),
    rule("feed_forward.w2.weight", "mlp.down_proj.weight"),
    rule("attention_norm.weight", "input_layernorm.weight"),
    rule("ffn_norm.weight", "post_attention_layernorm.weight"),
]
_QK_NORMS = [rule(f"attention.{norm}.weight", f"self_attn.{norm}.weight") for norm in ("q_norm", "k_norm")]


def recognises(names: Iterable[str]) -> bool:
    return any(map(_SIGN.fullmatch, names))


def naming(names: Iterable[str], config: Config | None) -> Naming:
    if config is None:
        caveat = (
            "These are torchtitan's names, under which transformers would load random weights. "
            "Pass --model, so that its config tells Llama 3 from Qwen3."
        )
        return Naming(_NAME, caveat=caveat)
    if config.model_type not in _MODEL_TYPES:
        obstacle = UnsupportedError(
            f"These are torchtitan's names, and only its Llama 3 and Qwen3 are mapped, not '{config.model_type}'. "
            "Use --names stored to keep them."
        )
        return Naming(_NAME, obstacle=obstacle)
    width = config.number("hidden_size") or -1
    layer = [*_LAYER, *_attention(config)]
    gate_and_up = ("mlp.gate_proj.weight", "mlp.up_proj.weight")
    layer.append(rule("feed_forward.w13.weight", gate_and_up, Expect((2, -1, width)), Fold(0, (2, -1)), Split(0)))
    if config.model_type != "llama":
        layer += _QK_NORMS
    if config.model_type == "qwen3_moe":
        layer += _experts(width)
    rules = [*_TOP, *(each.within("layers.{n}", "model.layers.{n}") for each in layer)]
    return Naming(_NAME, (as_spelled_in(rules, names),), foreign=True, is_redundant=_is_redundant)


def _is_redundant(name: str, tensor: LazyTensor) -> bool:
    if _EXPERT_BIAS.fullmatch(name):
        return not any(tensor.read())
    return _RECOMPUTED.fullmatch(name) is not None


def _attention(config: Config) -> list[Rule]:
    heads, width = config.number("num_attention_heads"), config.number("hidden_size")
    if not heads or not width:
        raise DamagedError(f"config.json from {config.origin} lacks num_attention_heads or hidden_size.")
    groups, size = config.number("num_key_value_heads") or heads, config.number("head_dim") or width // heads
    # torchtitan's Llama rotates neighbouring rows together; Hugging Face's pairs the two halves of a head.
    permuted = config.model_type == "llama"
    q_order = [Permute(heads, slots=(0,))] if permuted else []
    k_order = [Permute(groups)] if permuted else []
    fused_k_order = [Permute(groups, slots=(1,))] if permuted else []
    q, k, v = (f"self_attn.{letter}_proj.weight" for letter in "qkv")
    # Each key-value group holds its query heads, then its key head, then its value head.
    split = Split(0, (heads // groups, 1, 1), groups)
    rules = []
    for module in ("attention", "attention.qkv_linear"):
        fused_shape = Expect(((heads + 2 * groups) * size, -1))
        rules += [
            rule(f"{module}.wq.weight", q, Expect((heads * size, -1)), *q_order),
            rule(f"{module}.wk.weight", k, Expect((groups * size, -1)), *k_order),
            rule(f"{module}.wv.weight", v),
            rule(f"{module}.wqkv.weight", (q, k, v), fused_shape, split, *q_order, *fused_k_order),
        ]
    return rules


def _experts(width: int) -> list[Rule]:
    gate, up, down = (f"mlp.experts.{{expert}}.{name}_proj.weight" for name in ("gate", "up", "down"))
    rules = []
    for block in ("moe", "feed_forward"):
        rules.append(rule(f"{block}.router.gate.weight", "mlp.gate.weight"))
        for stacks in ("experts", "routed_experts", "routed_experts.inner_experts"):
            for suffix in ("", "_EFD", "_EDF", ".weight"):
                w1, w3, w2, w13 = (f"{block}.{stacks}.{name}{suffix}" for name in ("w1", "w3", "w2", "w13"))
                rules += [
                    rule(w1, gate, Expect((-1, -1, width)), Unstack()),
                    rule(w3, up, Expect((-1, -1, width)), Unstack()),
                    rule(w2, down, Expect((-1, width, -1)), Unstack()),
                    rule(w13, (gate, up), Expect((-1, 2, -1, width)), Unstack(), Fold(0, (2, -1)), Split(0)),
                ]
    return rules
