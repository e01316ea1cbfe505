"""Any class of the installed transformers, built small."""

import re

import torch
import transformers

from tests.support.common import randomize

_MOST_PARAMETERS = 4_000_000
_DEPTH = re.compile(r"(num|n)_(\w+_)?layers?|(en|de)coder_layers|depth|num_blocks")
# What a field is about, by the first pattern that its name ends with.
_KINDS = {
    "experts_per_tok|moe_k|moe_topk|top_k_experts": "chosen",
    "n_group|topk_group|first_k_dense_replace|n_shared_experts|token_id|token_index": "one",
    "(num|local|routed)_experts": "experts",
    "(key_value|kv)_heads": "kv_heads",
    "(attention|num|n)_heads?": "heads",
    "head_dim|d_kv|lora_rank": "head",
    "mamba_d_(head|state)": "state",
    "intermediate_(size|dim)|ffn_(dim|hidden_size)|d_ff|n_inner|mlp_dim": "inner",
    "hidden_(size|dim)|d_model|n_embd|embed_dim|^dim|embedding_size|projection_dim|put_dim|^width": "width",
    r"vocab_size\w*": "vocabulary",
    "position_embeddings|n_positions": "positions",
}
_COMMON = {"chosen": 2, "one": 1, "state": 16, "positions": 48}
UNEQUAL = _COMMON | {"experts": 5, "kv_heads": 1, "heads": 2, "head": 16, "inner": 40, "width": 32, "vocabulary": 53}
# A transposed or fused tensor has the shape of the plain one here, so only names can tell them apart.
SQUARE = _COMMON | {"experts": 4, "kv_heads": 4, "heads": 4, "head": 8, "inner": 32, "width": 32, "vocabulary": 32}
HALF = SQUARE | {"inner": 16, "vocabulary": 64}
_UNSET_BUT_NEEDED = ("head_dim", "num_key_value_heads", "n_routed_experts", "n_shared_experts", "num_experts_per_tok")


def _shrink(config, sizes, depth):
    fields, old_depth = vars(config), getattr(config, "num_hidden_layers", None)
    for name, value in list(fields.items()):
        kind = next((kind for ending, kind in _KINDS.items() if re.search(f"({ending})$", name)), None)
        if isinstance(value, transformers.PreTrainedConfig):
            _shrink(value, sizes, depth)
        elif depth and type(value) is int and _DEPTH.fullmatch(name):
            fields[name] = min(value, depth)
        elif kind and ((type(value) is int and value > 0) or (value is None and name in _UNSET_BUT_NEEDED)):
            fields[name] = min(value or sizes[kind], sizes[kind])
        elif depth and isinstance(value, list) and len(value) == old_depth and old_depth > depth:
            unusual = [item for item in value if item != value[0]]
            fields[name] = value[: depth - 1] + (unusual or value)[:1]


def small_model(name, sizes=UNEQUAL, **changes):
    """None if these sizes do not suit the class."""
    kind = getattr(transformers, name)
    for depth in (3, None):  # Some configs lay out their layers in ways that allow no other number.
        try:
            config = kind.config_class()
            _shrink(config, sizes, depth)
            config = kind.config_class.from_dict(config.to_dict())
            config.update(changes)
            with torch.device("meta"):
                count = sum(tensor.numel() for tensor in kind(config).state_dict().values())
            if count <= _MOST_PARAMETERS:
                return randomize(kind(config))
        except Exception:
            continue
    return None
