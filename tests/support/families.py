"""Small models whose names in memory are not the published ones."""

import re

import transformers
from safetensors.torch import save_file

from tests.support.common import SIZES, language_model, load_strictly, randomize, read_folder

EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 8}  # Half the width, so that a swapped axis still fits.

TOWER = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 8,
    "patch_size": 4,
}

QWEN_TOWER = {
    "depth": 1,
    "num_heads": 2,
    "embed_dim": 8,
    "hidden_size": 16,
    "out_hidden_size": 16,
    "intermediate_size": 8,
}

QWEN_TEXT = SIZES | {"rope_parameters": {"rope_type": "default", "mrope_section": [1, 1, 0]}}

LATENT = {"kv_lora_rank": 4, "q_lora_rank": 4, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 4}


def vision_model(kind, text, vision, **fields):
    config = transformers.AutoConfig.for_model(kind, text_config=dict(text), vision_config=dict(vision), **fields)
    return randomize(transformers.AutoModelForImageTextToText.from_config(config))


FAMILIES = {
    "llama": language_model,
    "gpt_neox": lambda: language_model("gpt_neox"),
    "mixtral": lambda: language_model("mixtral", num_local_experts=3, intermediate_size=8),
    "qwen2_moe": lambda: language_model("qwen2_moe", num_experts=3, shared_expert_intermediate_size=6, **EXPERTS),
    "qwen3_moe": lambda: language_model("qwen3_moe", num_experts=11, **EXPERTS),
    "deepseek_v3": lambda: language_model(
        "deepseek_v3",
        num_key_value_heads=4,
        n_routed_experts=4,
        first_k_dense_replace=1,
        n_group=1,
        topk_group=1,
        **EXPERTS,
        **LATENT,
    ),
    "llava": lambda: vision_model(
        "llava", SIZES | {"model_type": "llama"}, TOWER | {"model_type": "clip_vision_model"}
    ),
    "gemma3": lambda: vision_model("gemma3", SIZES, TOWER, mm_tokens_per_image=4),
    "qwen2_vl": lambda: vision_model("qwen2_vl", QWEN_TEXT, QWEN_TOWER),
    "qwen2_5_vl": lambda: vision_model("qwen2_5_vl", QWEN_TEXT, QWEN_TOWER),
}


def publish(model):
    """What save_pretrained writes for a model that was loaded from its original release."""
    model.save_pretrained("published")
    # Built from a config, it omits a level of the vision tower that every published checkpoint has.
    original = {
        re.sub(r"^vision_tower\.(?!vision_model)", "vision_tower.vision_model.", n): t
        for n, t in read_folder("published").items()
    }
    save_file(original, "published/model.safetensors", {"format": "pt"})
    load_strictly("published", type(model)).save_pretrained("republished")
    return read_folder("republished")
