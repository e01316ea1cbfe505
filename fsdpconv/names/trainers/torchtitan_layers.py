"""The names inside one of torchtitan's layers. Each release has moved some of them."""

from collections.abc import Iterator

from fsdpconv.errors import parsing
from fsdpconv.model.config import Config
from fsdpconv.names.ops import Expect, Fold, Join, Permute, Split, Transpose, Unstack
from fsdpconv.names.rules import Rule, rule
from fsdpconv.names.trainer import Attention, modules
from fsdpconv.readers.megatron.joining import gated_delta_sizes

DEEPSEEK = ("deepseek_v3", "kimi_k2")
_LATENT = {
    "wq": "q_proj",
    "wq_a": "q_a_proj",
    "q_norm": "q_a_layernorm",
    "wq_b": "q_b_proj",
    "wkv_a": "kv_a_proj_with_mqa",
    "kv_norm": "kv_a_layernorm",
    "wkv_b": "kv_b_proj",
    "inner_attention.wkv_b": "kv_b_proj",
    "wo": "o_proj",
}
_QK_NORMS = {"q_norm": "q_norm", "k_norm": "k_norm"}
_MIXTURES = ("moe", "feed_forward")
_STACKS = ("experts", "routed_experts", "routed_experts.inner_experts")


def layer_rules(config: Config, family: str) -> list[Rule]:
    width = config.number("hidden_size") or -1
    mlp = "feed_forward" if family == "llama4" else "mlp"
    rules = modules({"attention_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"})
    rules += [*_attention(config, family), *_gated("feed_forward", mlp, width)]
    if family in ("llama", "qwen3", "qwen3_5"):
        return rules

    router = "router" if family in ("llama4", "gpt_oss") else "gate"
    shared = "shared_experts" if family in DEEPSEEK else "shared_expert"
    mixture = modules({"router.gate": router, "shared_experts.gate": "shared_expert_gate"})
    mixture += _gated("shared_experts", shared, width)
    if family in DEEPSEEK:
        mixture += [rule(f"expert_bias{suffix}", "gate.e_score_correction_bias") for suffix in ("", "_E")]
    experts = list({"gpt_oss": _gpt_oss_experts, "llama4": _llama4_experts}.get(family, _experts)(width))
    mixture += [each.within(stacks, "experts") for stacks in _STACKS for each in experts]
    return rules + [each.within(block, mlp) for block in _MIXTURES for each in mixture]


def _attention(config: Config, family: str) -> Iterator[Rule]:
    if family in DEEPSEEK:
        yield from (each.within("attention", "self_attn") for each in modules(_LATENT))
    elif family.startswith("qwen3_5"):  # wq has each head's gate after it, as q_proj has.
        full = modules({f"w{letter}": f"{letter}_proj" for letter in "qkvo"} | _QK_NORMS)
        for module in ("attention", "attn"):
            yield from (each.within(module, "self_attn") for each in full)
            yield from (each.within(module, "linear_attn") for each in _gated_delta(config))
    else:
        # Llama 4 rotates neighbouring rows together in transformers too.
        attention, paired = Attention.of(config), family == "llama"
        for module in ("attention", "attention.qkv_linear"):
            yield from attention.apart((f"{module}.w{letter}" for letter in "qkv"), paired=paired)
            yield from attention.fused(f"{module}.wqkv", grouped=True, paired=paired)
        own = modules({"wo": "o_proj"} | (_QK_NORMS if family.startswith("qwen3") else {}))
        own += [rule("sinks", "sinks")] if family == "gpt_oss" else []
        yield from (each.within("attention", "self_attn") for each in own)


def _gated_delta(config: Config) -> Iterator[Rule]:
    with parsing(f"config.json from {config.origin}"):
        join = Join(0, tuple(gated_delta_sizes(config.fields, with_gates=False).values()))
    for stored, published in (("in_proj", "in_proj_qkv"), ("conv", "conv1d")):
        yield rule((f"{stored}_{letter}.weight" for letter in "qkv"), f"{published}.weight", join)
    yield from modules({name: name for name in ("in_proj_z", "in_proj_a", "in_proj_b", "norm", "out_proj")})
    yield from (rule(name, name) for name in ("A_log", "dt_bias"))


def _gated(stored: str, published: str, width: int) -> list[Rule]:
    rules = modules({"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"})
    gate_and_up = ("gate_proj.weight", "up_proj.weight")
    rules.append(rule("w13.weight", gate_and_up, Expect((2, -1, width)), Fold(0, (2, -1)), Split(0)))
    return [each.within(stored, published) for each in rules]


def _experts(width: int) -> Iterator[Rule]:
    gate, up, down = (f"{{expert}}.{name}_proj.weight" for name in ("gate", "up", "down"))
    for suffix in ("", "_EFD", "_EDF", ".weight"):
        yield rule(f"w1{suffix}", gate, Expect((-1, -1, width)), Unstack())
        yield rule(f"w3{suffix}", up, Expect((-1, -1, width)), Unstack())
        yield rule(f"w2{suffix}", down, Expect((-1, width, -1)), Unstack())
        yield rule(f"w13{suffix}", (gate, up), Expect((-1, 2, -1, width)), Unstack(), Fold(0, (2, -1)), Split(0))


def _llama4_experts(width: int) -> Iterator[Rule]:
    """They are published as stacks of (expert, in, out)."""
    for into, out_of in (("", ""), ("_EFD", "_EDF")):
        yield rule((f"w1{into}", f"w3{into}"), "gate_up_proj", Expect((-1, -1, width)), Join(1), Transpose(1, 2))
        yield rule(f"w2{out_of}", "down_proj", Expect((-1, width, -1)), Transpose(1, 2))


def _gpt_oss_experts(width: int) -> Iterator[Rule]:
    """Likewise, and the gate's outputs alternate with up's. So they do in mlp1, but w13 has them apart."""
    alternate = (Fold(1, (2, -1)), Permute(1, 1, undo=True))
    yield rule("w13.weight", "gate_up_proj", Expect((-1, 2, -1, width)), *alternate, Transpose(1, 2))
    yield rule("w13.bias", "gate_up_proj_bias", Expect((-1, 2, -1)), *alternate)
    for name in ("mlp1_weight", "mlp1_weight_EGD"):
        yield rule(name, "gate_up_proj", Expect((-1, -1, width)), Transpose(1, 2))
    for name in ("mlp2_weight", "mlp2_weight_EDF", "w2.weight"):
        yield rule(name, "down_proj", Expect((-1, width, -1)), Transpose(1, 2))
    yield from (rule(name, "gate_up_proj_bias") for name in ("mlp1_bias", "mlp1_bias_EG"))
    yield from (rule(name, "down_proj_bias") for name in ("mlp2_bias", "mlp2_bias_ED", "w2.bias"))
