"""litgpt's dense models."""

from fsdpconv.model.config import Config
from fsdpconv.names.ops import Join, Op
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
from fsdpconv.names.trainers.litgpt_settings import validate_against_config
from fsdpconv.regexes import regex

_EMBEDDING = "transformer.wte"
# Whether the rows go group by group, as they did in the module's old name, up to release 0.5.4.
_FUSED = {"attn.qkv": False, "attn.attn": True}
_LLAMA = {
    "norm_1": "input_layernorm",
    "norm_2": "post_attention_layernorm",
    "attn.proj": "self_attn.o_proj",
    "attn.norm_q": "self_attn.q_norm",
    "attn.norm_k": "self_attn.k_norm",
    "mlp.fc_1": "mlp.gate_proj",
    "mlp.fc_2": "mlp.up_proj",
    "mlp.proj": "mlp.down_proj",
}
_NORMS_AFTER = {"post_attention_norm": "post_attention_layernorm", "post_mlp_norm": "post_feedforward_layernorm"}
_GEMMA = _LLAMA | _NORMS_AFTER | {"norm_2": "pre_feedforward_layernorm"}
_WIDENING_MLP = {"mlp.fc": "mlp.dense_h_to_4h", "mlp.proj": "mlp.dense_4h_to_h"}
_TWO_NORMS = {name: _LLAMA[name] for name in ("norm_1", "norm_2")}
_LAYERS = dict.fromkeys(("llama", "mistral", "gemma", "qwen2", "qwen3"), _LLAMA) | {
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA,
    "olmo2": _LLAMA | _NORMS_AFTER,
    "phi": {"norm_1": "input_layernorm", "attn.proj": "self_attn.dense", "mlp.fc": "mlp.fc1", "mlp.proj": "mlp.fc2"},
    "phi3": _TWO_NORMS | {"attn.proj": "self_attn.o_proj", "mlp.proj": "mlp.down_proj"},
    "gpt_neox": _TWO_NORMS | _WIDENING_MLP | {"attn.proj": "attention.dense"},
    "falcon": _TWO_NORMS | _WIDENING_MLP | {"attn.proj": "self_attention.dense"},
}
# The embedding, the head, the final norm and the layers, where those are not named as Llama's.
_TOPS = {
    "phi": (*LLAMA_ENDS, "model.final_layernorm", "model.layers"),
    "gpt_neox": ("gpt_neox.embed_in", "embed_out", "gpt_neox.final_layer_norm", "gpt_neox.layers"),
    "falcon": ("transformer.word_embeddings", "lm_head", "transformer.ln_f", "transformer.h"),
}
# The families that are published with one module for q, k and v; and whether its rows go group by group.
_PUBLISHED_FUSED = {
    "phi3": ("self_attn.qkv_proj", False),
    "gpt_neox": ("attention.query_key_value", True),
    "falcon": ("self_attention.query_key_value", True),
}


def _rules(run: SavedRun) -> list[Rule]:
    validate_against_config(run)
    config = run.config
    names = _LAYERS[config.model_type]
    if config.fields.get("new_decoder_architecture") and config.number("num_ln_in_parallel_attn") != 1:
        names = names | {"norm_1": "ln_attn", "norm_2": "ln_mlp"}
    layer = modules(names) + _attention(config)
    if config.model_type == "phi3":
        layer.append(rule(("mlp.fc_1.weight", "mlp.fc_2.weight"), "mlp.gate_up_proj.weight", Join(0)))
    embedding, head, norm, blocks = _TOPS.get(config.model_type, (*LLAMA_ENDS, "model.norm", "model.layers"))
    ends = vocabulary(run, (_EMBEDDING, "lm_head"), (embedding, head), without_padding(run, _EMBEDDING))
    return [*ends, *modules({"transformer.ln_f": norm}), *layers("transformer.h", layer, blocks)]


def _attention(config: Config) -> list[Rule]:
    attention = Attention.of(config)
    if config.model_type not in _PUBLISHED_FUSED:
        return [each for name, grouped in _FUSED.items() for each in attention.fused(name, grouped=grouped)]
    if config.model_type == "falcon":
        attention = attention._replace(groups=_falcon_groups(config, attention.heads))
    published, is_published_grouped = _PUBLISHED_FUSED[config.model_type]
    rules = []
    for name, grouped in _FUSED.items():
        for leaf in ("weight", "bias"):
            expect, split = attention.split(leaf, grouped=grouped)
            join = attention.split(leaf, grouped=is_published_grouped)[1].inverse()
            regrouping: list[Op] = [] if grouped == is_published_grouped else [split, join]
            rules.append(rule(f"{name}.{leaf}", f"{published}.{leaf}", expect, *regrouping))
    return rules


def _falcon_groups(config: Config, heads: int) -> int:
    if config.fields.get("new_decoder_architecture"):
        return config.number("num_kv_heads") or heads
    return 1 if config.fields.get("multi_query", True) else heads


LITGPT = Trainer(
    "litgpt",
    regex(r"transformer\.h\.\d+\.attn\.(qkv|attn)\.weight"),
    tuple(_LAYERS),
    _rules,
    settings=lambda files: files.yaml("model_config.yaml"),
)
