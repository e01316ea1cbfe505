"""The names inside one of Megatron's layers, in each spelling that its formats and its layer specs give them."""

from collections.abc import Iterator

from fsdpconv.errors import DamagedError, parsing
from fsdpconv.model.config import Config
from fsdpconv.names.ops import Expect, Join, Op, Permute, Regroup, Shift, Split, Stack, Transpose, Unstack
from fsdpconv.names.rules import Rule, rule
from fsdpconv.names.trainer import Attention, modules, qkv
from fsdpconv.names.trainers.megatron_families import Family
from fsdpconv.readers.megatron.joining import gated_delta_sizes

_LEAVES = ("weight", "bias")
_USUAL_MLP = ("gate_proj", "up_proj", "down_proj")

# A norm is either a module of its own, or fused into the linear layer that follows it, as in Transformer Engine.
_BEFORE_ATTENTION = ("input_layernorm.", "self_attention.linear_qkv.layer_norm_", "self_attention.in_proj.layer_norm_")
_BEFORE_MLP = ("pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_")
_NORMS = {"input_layernorm": _BEFORE_ATTENTION, "post_attention_layernorm": _BEFORE_MLP}
# Megatron Bridge puts Gemma's further norms inside the linear layer before them, and mbridge beside it.
_GEMMA_NORMS = _NORMS | {
    "post_attention_layernorm": ("self_attention.linear_proj.post_layernorm.", "post_attention_layernorm."),
    "pre_feedforward_layernorm": _BEFORE_MLP,
    "post_feedforward_layernorm": ("mlp.linear_fc2.post_layernorm.", "post_feedforward_layernorm."),
}
_QK_NORMS = {f"self_attn.{x}_norm": (f"self_attention.{x}_layernorm.",) for x in "qk"}
_LATENT_NORMS = {
    f"self_attn.{x}_a_layernorm": (f"self_attention.{x}_layernorm.", f"self_attention.linear_{x}_up_proj.layer_norm_")
    for x in ("q", "kv")
}
TWINS = tuple(
    (f".{usual}weight", f".{twin}weight")
    for usual, twin in (
        _BEFORE_MLP[::-1],
        *(starts[::-1] for starts in _LATENT_NORMS.values()),
        _GEMMA_NORMS["post_attention_layernorm"],
        _GEMMA_NORMS["post_feedforward_layernorm"],
    )
)
_LATENT = {
    "self_attention.linear_q_proj": "self_attn.q_proj",
    "self_attention.linear_q_down_proj": "self_attn.q_a_proj",
    "self_attention.linear_q_up_proj": "self_attn.q_b_proj",
    "self_attention.linear_kv_down_proj": "self_attn.kv_a_proj_with_mqa",
    "self_attention.linear_kv_up_proj": "self_attn.kv_b_proj",
}
# The torch_dist format stacks the experts. The others number them: as modules, or as the weights of a grouped GEMM.
_STACKED_EXPERTS = "mlp.experts.experts.{layer}.{leaf}"
_NUMBERED_EXPERTS = (
    "mlp.experts.local_experts.{{expert}}.{layer}.{leaf}",
    "mlp.experts.experts.{{expert}}.{layer}.{leaf}",
    "mlp.experts.{layer}.{leaf}{{expert}}",
)


def layer_rules(config: Config, family: Family, *, is_swift: bool) -> list[Rule]:
    norms = _GEMMA_NORMS if family.name.startswith("gemma") else _NORMS
    norms = norms | (_LATENT_NORMS if family.has_latent_attention else _QK_NORMS)
    rules = [rule(f"{start}weight", f"{published}.weight") for published, starts in norms.items() for start in starts]
    rules += modules({"self_attention.linear_proj": "self_attn.o_proj"})
    if family.has_latent_attention:
        rules += modules(_LATENT)
    elif family.has_gated_delta:
        rules += [_gated_attention(Attention.of(config)), *_gated_delta(config, family, is_swift)]
    else:
        rules += Attention.of(config).fused("self_attention.linear_qkv", grouped=True)
    if family.name == "gpt_oss":
        rules.append(rule("self_attention.core_attention.softmax_offset", "self_attn.sinks"))
    return rules + mlp("mlp", "mlp") + (_mixture(family) if family.router is not None else [])


def _gated_attention(attention: Attention) -> Rule:
    """A group has its query heads, their gates, its key and its value. transformers has each gate after its head."""
    heads, groups, size = attention
    rows, split = (2 * heads + 2 * groups) * size, Split(0, (2 * heads // groups, 1, 1), groups)
    by_head = Regroup(2, heads // groups, groups, slots=(0,))
    return rule("self_attention.linear_qkv.weight", qkv("weight"), Expect((rows, -1)), split, by_head)


def _gated_delta(config: Config, family: Family, is_swift: bool) -> Iterator[Rule]:
    with parsing(f"config.json from {config.origin}"):
        sizes, groups = gated_delta_sizes(config.fields, with_gates=True), int(config.fields["linear_num_key_heads"])
    if min(groups, *sizes.values()) < 1:
        raise DamagedError(f"config.json from {config.origin} lacks valid sizes for its linear attention.")

    def joined(module: str, parts: tuple[str, ...], published: str, groups: int = 1) -> Rule:
        join = Join(0, tuple(sizes[part] // groups for part in parts), groups)
        return rule(
            (f"self_attention.{module}.weight.{part}" for part in parts), f"linear_attn.{published}.weight", join
        )

    yield joined("conv1d", ("query", "key", "value"), "conv1d")
    if family.name == "qwen3_next":  # Its rows go key head by key head.
        yield joined("in_proj", ("query", "key", "value", "z"), "in_proj_qkvz", groups)
        yield joined("in_proj", ("beta", "alpha"), "in_proj_ba", groups)
    else:
        yield joined("in_proj", ("query", "key", "value"), "in_proj_qkv")
        for part in ("z", "beta", "alpha"):
            yield rule(f"self_attention.in_proj.weight.{part}", f"linear_attn.in_proj_{part[0]}.weight")
    for name in ("A_log", "dt_bias", "out_proj.weight"):
        yield rule(f"self_attention.{name}", f"linear_attn.{name}")
    # This is the one norm that transformers does not store less one. Of Megatron's trainers, only ms-swift follows it.
    yield rule("self_attention.out_norm.weight", "linear_attn.norm.weight", *([] if is_swift else [Shift(1)]))


def mlp(stored: str, published: str) -> list[Rule]:
    return _gated(stored + ".{layer}.{leaf}", published, _USUAL_MLP)


def _gated(stored: str, published: str, names: tuple[str, str, str], *first: Op) -> list[Rule]:
    """linear_fc1 is all of the gate's rows, and then all of up's. Some formats store the two as `_w` and `_v`."""
    rules = []
    for leaf in _LEAVES:
        fc1, fc2 = (stored.format(layer=f"linear_fc{number}", leaf=leaf) for number in (1, 2))
        gate, up, down = (f"{published}.{name}.{leaf}" for name in names)
        rules += [rule(fc1, (gate, up), *first, Split(0)), rule(fc2, down, *first)]
        rules += [rule(f"{fc1}_w", gate, *first), rule(f"{fc1}_v", up, *first)]
    return rules


def _mixture(family: Family) -> list[Rule]:
    block, names = ("block_sparse_moe", ("w1", "w3", "w2")) if family.name == "mixtral" else ("mlp", _USUAL_MLP)
    rules = modules({"mlp.router": "mlp.router" if family.name == "gpt_oss" else f"{block}.gate"})
    if family.scoring == "sigmoid":
        rules.append(rule("mlp.router.expert_bias", "mlp.gate.e_score_correction_bias"))
    if family.shared_expert:
        rules += mlp("mlp.shared_experts", f"mlp.{family.shared_expert}")
        rules.append(rule("mlp.shared_experts.gate_weight", "mlp.shared_expert_gate.weight"))
    if family.name in ("gpt_oss", "qwen3_vl_moe"):  # These have no names for a single expert.
        return rules + list(_as_stacks(is_gpt_oss=family.name == "gpt_oss"))
    experts = f"{block}.experts.{{expert}}"
    rules += _gated(_STACKED_EXPERTS, experts, names, Unstack())
    return rules + [each for stored in _NUMBERED_EXPERTS for each in _gated(stored, experts, names)]


def _as_stacks(*, is_gpt_oss: bool) -> Iterator[Rule]:
    """gpt-oss has its stacks as (expert, in, out), in which the gate's outputs and up's alternate."""
    for stored in (_STACKED_EXPERTS, *_NUMBERED_EXPERTS):
        stack: list[Op] = [] if stored == _STACKED_EXPERTS else [Stack()]
        for leaf, ending in zip(_LEAVES, ("", "_bias"), strict=True):
            fc1, fc2 = (stored.format(layer=f"linear_fc{number}", leaf=leaf) for number in (1, 2))
            turn: list[Op] = [Transpose(1, 2)] if is_gpt_oss and leaf == "weight" else []
            alternate: list[Op] = [Permute(1, 1, undo=True)] if is_gpt_oss else []
            yield rule(fc1, f"mlp.experts.gate_up_proj{ending}", *stack, *alternate, *turn)
            yield rule(
                (f"{fc1}_w", f"{fc1}_v"), f"mlp.experts.gate_up_proj{ending}", *stack, Join(1), *alternate, *turn
            )
            yield rule(fc2, f"mlp.experts.down_proj{ending}", *stack, *turn)
