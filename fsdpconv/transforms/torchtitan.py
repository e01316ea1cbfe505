"""From torchtitan's Llama 3 and Qwen3 to their Hugging Face names."""

import re
from collections.abc import Iterator

from fsdpconv.errors import DamagedError, UnsupportedError
from fsdpconv.model.config import Config
from fsdpconv.notes import Notes
from fsdpconv.readers.wrappers import uniquely
from fsdpconv.tensors.assembled import concatenate
from fsdpconv.tensors.lazy import LazyTensor, Tensors
from fsdpconv.tensors.views import Rows, rows_of, unstack

_Named = Iterator[tuple[str, LazyTensor]]

_SIGN = re.compile(r"tok_embeddings\.weight|layers\.\d+\.attention\.(wo|wq|qkv_linear\.\w+)\.weight")
_LAYER = re.compile(r"layers\.(\d+)\.(.+)")
_TOP = {
    "tok_embeddings.weight": "model.embed_tokens.weight",
    "norm.weight": "model.norm.weight",
    "output.weight": "lm_head.weight",
    "lm_head.weight": "lm_head.weight",
}
_DENSE = {
    "attention.wq.weight": "self_attn.q_proj.weight",
    "attention.wk.weight": "self_attn.k_proj.weight",
    "attention.wv.weight": "self_attn.v_proj.weight",
    "attention.wo.weight": "self_attn.o_proj.weight",
    "feed_forward.w1.weight": "mlp.gate_proj.weight",
    "feed_forward.w3.weight": "mlp.up_proj.weight",
    "feed_forward.w2.weight": "mlp.down_proj.weight",
    "attention_norm.weight": "input_layernorm.weight",
    "ffn_norm.weight": "post_attention_layernorm.weight",
}
_QWEN3 = _DENSE | {
    "attention.q_norm.weight": "self_attn.q_norm.weight",
    "attention.k_norm.weight": "self_attn.k_norm.weight",
}
_ROUTERS = dict.fromkeys(("moe.router.gate.weight", "feed_forward.router.gate.weight"), "mlp.gate.weight")
_LAYER_TABLES = {"llama": _DENSE, "qwen3": _QWEN3, "qwen3_moe": _QWEN3 | _ROUTERS}
_EXPERTS = re.compile(
    r"(?:moe|feed_forward)\.(?:experts|routed_experts(?:\.inner_experts)?)\.(w1|w2|w3|w13)(?:_EFD|_EDF|\.weight)?"
)
_PROJECTIONS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_RECOMPUTED = re.compile(r"freqs_cis|rope_cache|layers\.\d+\.(moe|feed_forward)\.(router\.)?tokens_per_expert(_E)?")
_EXPERT_BIAS = re.compile(r"layers\.\d+\.(moe|feed_forward)\.(router\.)?expert_bias(_E)?")


def is_titan(tensors: Tensors) -> bool:
    return any(map(_SIGN.fullmatch, tensors))


def to_hub(tensors: Tensors, config: Config | None, notes: Notes) -> Tensors:
    if config is None:
        notes.warn(
            "These are torchtitan's names, under which transformers would load random weights. "
            "Pass --model, so that its config tells Llama 3 from Qwen3."
        )
        return tensors
    if config.model_type not in _LAYER_TABLES:
        raise UnsupportedError(
            f"These are torchtitan's names, and only its Llama 3 and Qwen3 are mapped, not '{config.model_type}'. "
            "Use --names stored to keep them."
        )
    result = uniquely((name, *new) for name, tensor in tensors.items() for new in _map(name, tensor, config, notes))
    notes.tell(
        f"Mapped torchtitan's names to {config.model_type}{', and permuted q and k' * (config.model_type == 'llama')}."
    )
    return result


def _map(name: str, tensor: LazyTensor, config: Config, notes: Notes) -> _Named:
    table, layer = _LAYER_TABLES[config.model_type], _LAYER.fullmatch(name)
    prefix, key = (f"model.layers.{layer[1]}.", layer[2].replace("qkv_linear.", "")) if layer else ("", "")
    if name in _TOP:
        yield _TOP[name], tensor
    elif _RECOMPUTED.fullmatch(name) or (_EXPERT_BIAS.fullmatch(name) and not any(tensor.read())):
        notes.tell(f"Left out {name.rpartition('.')[2]}, a buffer that does not change the model's output.")
    elif (experts := _EXPERTS.fullmatch(key)) and config.model_type == "qwen3_moe":
        _require(len(tensor.shape) == (4 if experts[1] == "w13" else 3) and tensor.numel > 0, name, tensor, config)
        for number, expert in enumerate(unstack(tensor)):
            for part, matrix in _w13(expert, name, config) if experts[1] == "w13" else [(experts[1], expert)]:
                yield f"{prefix}mlp.experts.{number}.{_PROJECTIONS[part]}.weight", matrix
    elif key == "attention.wqkv.weight":
        for part, matrix in _wqkv(tensor, name, config):
            yield from _map(name.replace("wqkv", part), matrix, config, notes)
    elif key == "feed_forward.w13.weight":
        for part, matrix in _w13(tensor, name, config):
            yield from _map(name.replace("w13", part), matrix, config, notes)
    elif key in ("attention.wq.weight", "attention.wk.weight"):
        heads, kv_heads, head_size = _heads(config)
        count = heads if "wq" in key else kv_heads
        _require(len(tensor.shape) == 2 and tensor.shape[0] == count * head_size, name, tensor, config)
        yield prefix + table[key], _halves_apart(tensor, head_size) if config.model_type == "llama" else tensor
    elif key in table:
        yield prefix + table[key], tensor
    else:
        raise UnsupportedError(
            f"{name} has no counterpart in Hugging Face's {config.model_type}. Check --model; leave the tensor out "
            "with --exclude, or keep torchtitan's names with --names stored."
        )


def _require(sound: bool, name: str, tensor: LazyTensor, config: Config) -> None:
    if not sound:
        raise DamagedError(
            f"{name} has the shape {list(tensor.shape)}, which contradicts config.json from {config.origin}."
        )


def _heads(config: Config) -> tuple[int, int, int]:
    heads, width = config.number("num_attention_heads"), config.number("hidden_size")
    if not heads or not width:
        raise DamagedError(f"config.json from {config.origin} lacks num_attention_heads or hidden_size.")
    return heads, config.number("num_key_value_heads") or heads, config.number("head_dim") or width // heads


def _halves_apart(tensor: LazyTensor, head_size: int) -> LazyTensor:
    """torchtitan's Llama rotates neighbouring rows together; Hugging Face's pairs the two halves of a head."""
    within = [*range(0, head_size, 2), *range(1, head_size, 2)]
    return Rows(tensor, [head + row for head in range(0, tensor.shape[0], head_size) for row in within])


def _w13(tensor: LazyTensor, name: str, config: Config) -> _Named:
    """The gate and up projections, stacked on a first axis of 2."""
    _require(
        len(tensor.shape) == 3 and tensor.shape[0] == 2 and tensor.shape[2] == config.number("hidden_size"),
        name,
        tensor,
        config,
    )
    return zip(("w1", "w3"), unstack(tensor), strict=True)


def _wqkv(tensor: LazyTensor, name: str, config: Config) -> _Named:
    """Each key-value group holds its query heads, then its key head, then its value head."""
    heads, kv_heads, size = _heads(config)
    queries = heads // kv_heads * size
    group = queries + 2 * size
    _require(len(tensor.shape) == 2 and tensor.shape[0] == kv_heads * group, name, tensor, config)
    for part, first, count in (("wq", 0, queries), ("wk", queries, size), ("wv", queries + size, size)):
        yield part, concatenate(name, [(None, rows_of(tensor, n * group + first, count)) for n in range(kv_heads)])
