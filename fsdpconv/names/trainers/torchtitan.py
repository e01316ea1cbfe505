"""torchtitan's Llama 3 and Qwen3, in the spellings of its releases from 0.1 to 0.4. It began with Meta's names."""

import re

from fsdpconv.model.config import Config
from fsdpconv.names.ops import Expect, Fold, Split, Unstack
from fsdpconv.names.rules import Rule, rule
from fsdpconv.names.trainer import Attention, SavedRun, Trainer, layers, modules
from fsdpconv.names.trainers import meta
from fsdpconv.tensors.lazy import LazyTensor, Tensors

_SIGN = re.compile(
    r"layers\.\d+\.(attention\.(qkv_linear\.\w+|q_norm)\.weight|feed_forward\.w13\.weight|moe\.router\.gate\.weight)"
)
_RECOMPUTED = re.compile(r"freqs_cis|rope_cache|layers\.\d+\.(moe|feed_forward)\.(router\.)?tokens_per_expert(_E)?")
_EXPERT_BIAS = re.compile(r"layers\.\d+\.(moe|feed_forward)\.(router\.)?expert_bias(_E)?")


def _rules(run: SavedRun) -> list[Rule]:
    model_type, width = run.config.model_type, run.config.number("hidden_size") or -1
    attention, paired = Attention.of(run.config), model_type == "llama"
    gate_and_up = ("mlp.gate_proj.weight", "mlp.up_proj.weight")
    layer = [
        *meta.LAYER,
        rule("feed_forward.w13.weight", gate_and_up, Expect((2, -1, width)), Fold(0, (2, -1)), Split(0)),
    ]
    for module in ("attention", "attention.qkv_linear"):
        layer += attention.apart((f"{module}.w{letter}" for letter in "qkv"), paired=paired)
        layer += attention.fused(f"{module}.wqkv", grouped=True, paired=paired)
    if model_type != "llama":
        layer += modules({f"attention.{norm}": f"self_attn.{norm}" for norm in ("q_norm", "k_norm")})
    if model_type == "qwen3_moe":
        layer += _experts(width)
    return [*meta.top(run, "output", "lm_head"), *layers("layers", layer)]


def _is_redundant(name: str, tensor: LazyTensor) -> bool:
    if _EXPERT_BIAS.fullmatch(name):
        return not any(tensor.read())
    return _RECOMPUTED.fullmatch(name) is not None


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


def _shares_names(other: Trainer, tensors: Tensors, config: Config | None, *, has_saved: bool) -> bool:
    """Its Llama may have exactly Meta's names, or gpt-fast's. Meta's code has no Qwen."""
    is_qwen = other.name == "Meta" and config is not None and config.model_type in ("qwen3", "qwen3_moe")
    return other.name in ("Meta", "gpt-fast") and (has_saved or is_qwen or "lm_head.weight" in tensors)


TORCHTITAN = Trainer(
    "torchtitan",
    _SIGN,
    ("llama", "qwen3", "qwen3_moe"),
    _rules,
    ("output.weight", "lm_head.weight"),
    _is_redundant,
    saved=lambda files: "train_state" in files.keys,
    shares_names=_shares_names,
)
