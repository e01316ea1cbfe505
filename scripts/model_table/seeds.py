"""What some configs need before a model can be built, and have no default for. No value here gets into the table."""

_DECODER = {"model_type": "bert", "is_decoder": True, "add_cross_attention": True}
_INDEXER = {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 256}
_INDEXER |= {"indexer_budget": 128, "indexer_compress_ratio": 4}
_FEW_LAYERS = {"num_hidden_layers": 8}
_MIXED_MLPS = _FEW_LAYERS | {"mlp_layer_types": ["dense"] + ["sparse"] * 7}

SEEDS = {
    "aya_vision": {"vision_config": {"model_type": "siglip_vision_model", "vision_use_head": False}},
    "chameleon": {"vocabulary_map": {"<image>": 1}},
    "dbrx": {"attn_config": {"rope_theta": 10000.0}, "ffn_config": {"hidden_size": 2048}},
    "deepseek_ocr2": {"text_config": _MIXED_MLPS},
    "falcon": {"num_attention_heads": 8, "num_kv_heads": 2, "hidden_size": 512},
    "emu3": {"vocabulary_map": {"<image>": 1}},
    "encoder-decoder": {"encoder": {"model_type": "bert"}, "decoder": _DECODER},
    "lfm2_moe": _FEW_LAYERS | {"layer_types": ["conv", "full_attention"] * 4},
    "qwen3_omni_moe": {
        "talker_config": {"text_config": {"shared_expert_intermediate_size": 768}, "spatial_merge_size": 2}
    },
    "qwen4_exp": {"text_config": _INDEXER},
    "qwen4_exp_text": _INDEXER,
    "speech-encoder-decoder": {"encoder": {"model_type": "wav2vec2"}, "decoder": _DECODER},
    "vision-encoder-decoder": {"encoder": {"model_type": "vit"}, "decoder": _DECODER},
    "vision-text-dual-encoder": {"vision_config": {"model_type": "vit"}, "text_config": {"model_type": "bert"}},
}
"""By model type."""

NEEDED = {
    "head_dim": 128,
    "moe_intermediate_size": 96,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "num_key_value_heads": 4,
    "prediction_length": 8,
    "top_k_experts": 2,
    "vocab_size": 1000,
}
"""For any config that cannot be built while it has null there."""
