"""OLMo-core's dense transformers."""

from fsdpconv.errors import DamagedError
from fsdpconv.names.ops import Shift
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
from fsdpconv.names.trainers.olmo_core_settings import stored_settings, validate_against_config
from fsdpconv.regexes import regex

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
    validate_against_config(run)
    # Gemma stores each norm's weight less one.
    shift = [Shift(-1)] if run.config.model_type == "gemma3_text" else []
    layer = [rule(f"{old}.weight", f"{new}.weight", *shift) for old, new in (norms | _QK_NORMS).items()]
    layer += modules(_LAYER)
    layer += Attention.of(run.config).apart(
        (f"attention.w_{letter}" for letter in "qkv"), paired=run.settings.get("rope") == "complex"
    )
    ends = vocabulary(run, ("embeddings", "lm_head.w_out"), LLAMA_ENDS, without_padding(run, "embeddings"))
    return [*ends, rule("lm_head.norm.weight", "model.norm.weight", *shift), *layers("blocks", layer)]


OLMO_CORE = Trainer(
    "OLMo-core", regex(r"blocks\.\d+\.attention\.w_out\.weight"), tuple(_BLOCKS), _rules, settings=stored_settings
)
