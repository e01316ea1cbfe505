"""The models that are published in another form than transformers 5's save_pretrained gives them.

from_pretrained reads both forms, but vLLM, llama.cpp and transformers 4 know only the published one. The names are
those that llama.cpp's converter and vLLM's loaders look for.
"""

import re
from dataclasses import replace

from fsdpconv.matching.architecture import Architecture
from fsdpconv.matching.observation import fold_rules
from fsdpconv.names.rules import Rule, Table
from fsdpconv.tensors.lazy import Tensors

# By the start of the class's name: substitutions that lead, in this order, from the saved names to the published ones.
_RESPELLED = {
    "Kimi_K25For": (
        (r"^language_model\.model\.blocks\.", "language_model.model.layers."),
        (r"^model\.mm_projector\.", "mm_projector."),
        (r"^vision_tower\.encoder\.patch_embed\.", "vision_tower.patch_embed."),
    ),
    "DeepseekV4ForCausalLM": (
        (r"^model\.", ""),
        (r"^embed_tokens\.", "embed."),
        (r"^hc_head\.hc_", "hc_head_"),
        (r"\.attn\.norm\.", ".attn.kv_norm."),
    ),
}
_WITH_TURNED_EXPERTS = "Qwen3VLMoe"


def corrected(architecture: Architecture) -> Architecture:
    """What save_pretrained writes becomes a variant, and so is still read."""
    if architecture.name.startswith(_WITH_TURNED_EXPERTS) and not has_square_experts(architecture):
        return replace(architecture, rules=architecture.variants, variants=architecture.rules)
    respelled = next((each for start, each in _RESPELLED.items() if architecture.name.startswith(start)), None)
    if respelled is None:
        return architecture

    def published(name: str) -> str:
        for old, new in respelled:
            name = re.sub(old, new, name)
        return name

    tensors: Tensors = {name: parameter.meta_tensor() for name, parameter in architecture.parameters.items()}
    unchanged = Table(architecture.rules).translate(tensors).unmatched
    saved = [*architecture.rules, *fold_rules(Rule((name,), (name,)) for name in unchanged)]
    rules = [rule._replace(after=tuple(map(published, rule.after))) for rule in saved]
    return replace(architecture, rules=rules, variants=saved)


def is_corrected(architecture: Architecture) -> bool:
    return architecture.name.startswith((*_RESPELLED, _WITH_TURNED_EXPERTS))


def has_square_experts(architecture: Architecture) -> bool:
    """transformers 5 turns a published stack only if its shape calls for it, so a square one stays as in memory."""
    return architecture.name.startswith(_WITH_TURNED_EXPERTS) and any(
        ".experts." in name and parameter.shape[-1] == parameter.shape[-2]
        for name, parameter in architecture.parameters.items()
    )
