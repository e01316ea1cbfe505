"""OLMo-core's dense transformers."""

import re
from typing import Any

from fsdpconv.errors import DamagedError
from fsdpconv.model.folders import CONFIG
from fsdpconv.names.ops import Shift
from fsdpconv.names.rules import Rule, rule
from fsdpconv.names.saved_files import SavedFiles, dict_at
from fsdpconv.names.settings import Words, unsupported, validate_settings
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

_LAYER = {
    "attention.w_out": "self_attn.o_proj",
    "feed_forward.w1": "mlp.gate_proj",
    "feed_forward.w3": "mlp.up_proj",
    "feed_forward.w2": "mlp.down_proj",
}
_QK_NORMS = {"attention.q_norm": "self_attn.q_norm", "attention.k_norm": "self_attn.k_norm"}
# A block has its two norms under the same names whether they come before or after, so only its kind tells.
_BEFORE = {"attention_norm": "input_layernorm", "feed_forward_norm": "post_attention_layernorm"}
_AFTER = {"attention_norm": "post_attention_layernorm", "feed_forward_norm": "post_feedforward_layernorm"}
_AROUND = {
    "attention_norm": "input_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "feed_forward_norm": "pre_feedforward_layernorm",
    "post_feed_forward_norm": "post_feedforward_layernorm",
}
_BLOCKS = {
    "olmo2": ("reordered_norm", _AFTER),
    "olmo3": ("reordered_norm", _AFTER),
    "llama": ("default", _BEFORE),
    "qwen3": ("default", _BEFORE),
    "gemma3_text": ("peri_norm", _AROUND),
}


def _rules(run: SavedRun) -> list[Rule]:
    block, norms = _BLOCKS[run.config.model_type]
    if (trained := run.settings.get("block", block)) != block:
        raise DamagedError(
            f"The run's blocks are of the kind '{trained}', and {run.config.model_type}'s are '{block}', so the norms "
            "would be in other places. Check --model."
        )
    validate_settings(run, Words("n_heads", "n_kv_heads", "head_dim", "theta"))
    if run.settings.get("rope") == "mixed":
        raise unsupported("rope", "mixed")
    if run.settings.get("embed_scale") not in (None, 1) and run.config.model_type != "gemma3_text":
        raise unsupported("embed_scale", run.settings["embed_scale"])
    # Gemma stores each norm's weight less one.
    shift = [Shift(-1)] if run.config.model_type == "gemma3_text" else []
    layer = [rule(f"{old}.weight", f"{new}.weight", *shift) for old, new in (norms | _QK_NORMS).items()]
    layer += modules(_LAYER)
    layer += Attention.of(run.config).apart(
        (f"attention.w_{letter}" for letter in "qkv"), paired=run.settings.get("rope") == "complex"
    )
    ends = vocabulary(run, ("embeddings", "lm_head.w_out"), LLAMA_ENDS, without_padding(run, "embeddings"))
    return [*ends, rule("lm_head.norm.weight", "model.norm.weight", *shift), *layers("blocks", layer)]


def _settings(files: SavedFiles) -> dict[str, Any]:
    """From the experiment's config.json. Blocks may be given by name, and are then taken as one if they agree."""
    model = dict_at(files.json(CONFIG), "model")
    block = dict_at(model, "block")
    blocks = [block] if isinstance(block.get("name"), str) else [dict_at(block, name) for name in block]
    settings = {"embed_scale": model.get("embed_scale")} if blocks else {}
    for block in blocks:
        attention = dict_at(block, "sequence_mixer") or dict_at(block, "attention")
        rope = dict_at(attention, "rope")
        own = attention | {"block": block.get("name", "default"), "rope": rope.get("name"), "theta": rope.get("theta")}
        for name in ("block", "rope"):
            own[name] = own[name] if settings.get(name, own[name]) == own[name] else "mixed"
        settings |= {
            name: value if settings.get(name, value) == value or value == "mixed" else None
            for name, value in own.items()
        }
    return settings


OLMO_CORE = Trainer(
    "OLMo-core", re.compile(r"blocks\.\d+\.attention\.w_out\.weight"), tuple(_BLOCKS), _rules, settings=_settings
)
