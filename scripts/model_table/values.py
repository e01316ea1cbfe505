"""The values to try in each field of a config, by the kinds that fsdpconv/matching/tried.py tells apart."""

import re
from collections import defaultdict

from fsdpconv.matching.tried import ABSENT, ANYTHING, TEXT, exactly, kind_of

UNSET = object()
"""Stands for a field that config.json lacks."""

DEPTH = re.compile(r"(num|n)_(\w+_)?layers?|depth|(encoder|decoder)_layers")
_COUNTS = (2, 3, 4, 5, 6, 7, 8, 12, 16, 24, 48, 64, 100, 128, 1000, 4096)
_FLAGS = (True, False)
_ACTIVATIONS = ("silu", "gelu", "gelu_new", "gelu_pytorch_tanh", "relu", "quick_gelu")
_DTYPES = (None, "bfloat16", "float16", "float32")
_TOKEN_LISTS = ([2], [7, 9, 200000], [1, 106], [1, 3, 5])
_SCALINGS = [
    {key: kind} | fields
    for key in ("rope_type", "type")
    for kind, fields in (
        ("default", {}),
        ("linear", {"factor": 8.0}),
        ("yarn", {"factor": 4.0, "original_max_position_embeddings": 32768}),
        (
            "yarn",
            {
                "factor": 32.0,
                "original_max_position_embeddings": 16,
                "beta_fast": 32.0,
                "beta_slow": 1.0,
                "truncate": False,
            },
        ),
        (
            "llama3",
            {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192},
        ),
    )
]
_ROPES = [rope | {"rope_theta": theta} for rope in _SCALINGS if "rope_type" in rope for theta in (10000, 5e5)]
# Published configs have these, whether their class declares them or not.
_ANYWHERE = {
    "_attn_implementation_autoset": _FLAGS,
    "_sliding_window_pattern": (2, 6),
    "architectures": (None,),
    "attention_bias": _FLAGS,
    "bos_token_id": (None, 0, 1, 2, 200000),
    "cache_implementation": ("hybrid",),
    "decoder_start_token_id": (None, 0, 2),
    "dtype": _DTYPES,
    "eos_token_id": (None, 0, 1, 2, 200000, *_TOKEN_LISTS),
    "gradient_checkpointing": (False,),
    "head_dim": (None, 2, 6, 64, 128),
    "hidden_act": _ACTIVATIONS,
    "id2label": ({"0": "a"}, {"0": "a", "1": "b"}, {str(number): "a" for number in range(9)}),
    "label2id": ({"a": 0}, {"a": 1, "b": 0, "c": 2}),
    "max_window_layers": (2, 28),
    "mlp_bias": _FLAGS,
    "n_ctx": (16, 1024),
    "n_positions": (16, 512, 1024),
    "output_past": _FLAGS,
    "pad_token_id": (None, 0, 1, 2, 11, 999, 30000),
    "position_embedding_type": ("absolute",),
    "pretraining_tp": (1,),
    "problem_type": (None, "regression", "multi_label_classification"),
    "rope_interleaved": _FLAGS,
    "rope_local_base_freq": (10000, 1e4),
    "rope_scaling": (None, *_SCALINGS),
    "rope_theta": (10000, 1000000, 3.0, 5e5),
    "sliding_window": (None, 3, 4096),
    "sliding_window_pattern": (2, 6),
    "torch_dtype": _DTYPES,
    "use_cache": _FLAGS,
    "use_mrope": (False,),
    "use_sliding_window": _FLAGS,
}
_WHERE_DECLARED = {"feed_forward_proj": ("relu", "gated-gelu"), "mlp_only_layers": ([], [0])}
_BY_MODEL_TYPE = {
    "gpt_neox": {"rotary_emb_base": (10000, 1e4), "rotary_pct": (0.25, 0.5, 1.0)},
    "gpt_oss": {"experts_per_token": (2, 4), "initial_context_length": (16, 4096)},
    "granite": {"attention_multiplier": (0.015625, 1.0), "residual_multiplier": (0.22, 1.0)},
}
# Other programs put these into a config.
_OF_OTHERS = ("is_llama_config", "task_specific_params", "transformers.js_config", "unsloth_fixed", "unsloth_version")
_ANY = (None, True, 7, "word", {"word": "word"})


def candidates(section, aliases):
    """For each field that a section of the config may have, some values of each kind."""
    found, own = {}, _BY_MODEL_TYPE.get(section["model_type"], {})
    for name in dict.fromkeys([*section, *aliases, *_ANYWHERE, *own, *_OF_OTHERS]):
        usual = section.get(aliases.get(name, name), UNSET)
        if isinstance(usual, dict) and "model_type" in usual:  # A section of its own.
            continue
        # The default number of layers would make the builds slow, so it is tried apart.
        is_depth = DEPTH.fullmatch(aliases.get(name, name)) and type(usual) is int
        kinds = defaultdict(list, {} if is_depth and name in section and "decoder" not in name else {ABSENT: [UNSET]})
        if name in ("_name_or_path", "transformers_version"):
            kinds[TEXT] = ["", "4.43.0.dev0", "owner/name"]
        elif name in _OF_OTHERS:
            kinds[ANYTHING] = list(_ANY)
        else:
            for value in (1, 2, 3, 5, 8) if is_depth else own.get(name) or _values(name, usual):
                kinds[kind_of(value)].append(value)
            if usual is not UNSET and kind_of(usual) not in kinds:
                kinds[exactly(usual)] = [usual]
        found[name] = dict(kinds)
    return found


def _values(name, usual):
    """Those that configs are published with. Odd ones would only make the combinations that matter rarer."""
    if name in _ANYWHERE or name in _WHERE_DECLARED:
        return (_ANYWHERE | _WHERE_DECLARED)[name]
    if name == "rope_parameters" and isinstance(usual, dict):
        if "rope_type" not in usual:  # It has an entry for each kind of layer.
            return [usual | {"full_attention": rope} for rope in _ROPES]
        return [usual | rope for rope in _ROPES]
    if name == "layer_types" and usual:
        kinds = sorted({*usual, "full_attention", "sliding_attention"})
        return [usual, *([kind] for kind in kinds), kinds]
    if isinstance(usual, bool):
        return _FLAGS
    if isinstance(usual, str):
        return _ACTIVATIONS if usual in _ACTIVATIONS else ()
    if type(usual) is int and usual:
        return (1, *_COUNTS, usual, usual + 1, 2 * usual, *((None,) if "key_value" in name else ()))
    if type(usual) is float:
        return (0.0, 1e-12, 1e-5, 0.02, 0.9) if usual < 1 else (1.0, 1.5, 50.0)
    return ()
