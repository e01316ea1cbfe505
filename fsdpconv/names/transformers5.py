"""The names that transformers 5 keeps in memory, where they differ from the published ones."""

from fsdpconv.model.config import Config
from fsdpconv.names.ops import Expect, Split, Unstack
from fsdpconv.names.rules import Rule, rule

_TOWER_LEVELS = ("embeddings", "encoder", "pre_layrnorm", "post_layernorm", "head")
_LLAVA = [
    rule("model.language_model.*", "language_model.model.*"),
    rule("lm_head.*", "language_model.lm_head.*"),
    rule("model.multi_modal_projector.*", "multi_modal_projector.*"),
    # CLIP and SigLIP towers lost a level in memory, and save_pretrained does not always restore it.
    *(
        rule(f"{tower}.{level}.*", f"vision_tower.vision_model.{level}.*")
        for tower in ("model.vision_tower", "vision_tower")
        for level in _TOWER_LEVELS
    ),
    rule("model.vision_tower.*", "vision_tower.*"),
]
_QWEN_VL = [rule("model.language_model.*", "model.*"), rule("model.visual.*", "visual.*")]
_RENAMED = {
    "llava": _LLAVA,
    "gemma3": _LLAVA,
    "qwen2_vl": _QWEN_VL,
    "qwen2_5_vl": _QWEN_VL,
    "gpt_neox": [rule("lm_head.*", "embed_out.*")],
}
# The published block, and what each expert's gate, up and down projections are called in it.
_EXPERTS = {
    "mixtral": ("block_sparse_moe", "w1", "w3", "w2"),
    **dict.fromkeys(("qwen2_moe", "qwen3_moe", "deepseek_v3"), ("mlp", "gate_proj", "up_proj", "down_proj")),
}
MODEL_TYPES = {*_RENAMED, *_EXPERTS}


def rules_for(config: Config) -> list[Rule]:
    if config.model_type not in _EXPERTS:
        return _RENAMED.get(config.model_type, [])
    block, *projections = _EXPERTS[config.model_type]
    gate, up, down = (f"*.{block}.experts.{{expert}}.{projection}.weight" for projection in projections)
    width = config.number("hidden_size") or -1
    rules = [
        rule("*.mlp.experts.gate_up_proj", (gate, up), Expect((-1, -1, width)), Unstack(), Split(0)),
        rule("*.mlp.experts.down_proj", down, Expect((-1, width, -1)), Unstack()),
    ]
    if block != "mlp":
        rules.append(rule("*.mlp.gate.weight", f"*.{block}.gate.weight"))
    return rules
