"""The names of Meta's Llama code, which Mistral's and lingua share, and gpt-fast's variation on them."""

import re
from typing import Any

from fsdpconv.model.config import Config
from fsdpconv.names.attention_settings import Setting, compare_theta
from fsdpconv.names.rules import Rule
from fsdpconv.names.saved_files import SavedFiles, dict_at
from fsdpconv.names.settings import Words, validate_settings
from fsdpconv.names.trainer import LLAMA_ENDS, Attention, SavedRun, Trainer, layers, modules, vocabulary
from fsdpconv.regexes import regex
from fsdpconv.tensors.lazy import LazyTensor

SIGN = regex(r"tok_embeddings\.weight|layers\.\d+\.attention\.(wo|wq)\.weight")
_RECOMPUTED = regex(r"(rope\.freqs|freqs_cis|rope_embeddings\.freqs_cis|.*\.inner_attention\.rope\.freqs)")
_TIED_HEAD = "output.tied_module"

LAYER = modules(
    {
        "attention.wo": "self_attn.o_proj",
        "feed_forward.w1": "mlp.gate_proj",
        "feed_forward.w3": "mlp.up_proj",
        "feed_forward.w2": "mlp.down_proj",
        "attention_norm": "input_layernorm",
        "ffn_norm": "post_attention_layernorm",
    }
)


def top(run: SavedRun, *heads: str) -> list[Rule]:
    ends = (rule for head in heads for rule in vocabulary(run, ("tok_embeddings", head), LLAMA_ENDS))
    return [*modules({"norm": "model.norm"}), *dict.fromkeys(ends)]


def _rules(run: SavedRun) -> list[Rule]:
    validate_settings(run, Words("n_heads", "n_kv_heads", "head_dim", "norm_eps"))
    compare_theta(run, Setting("rope_theta", run.settings.get("rope_theta")))
    attention = Attention.of(run.config).apart((f"attention.w{letter}" for letter in "qkv"), paired=True)
    return [*top(run, "output", _TIED_HEAD), *layers("layers", LAYER + attention)]


def _gpt_fast_rules(run: SavedRun) -> list[Rule]:
    attention = Attention.of(run.config).fused("attention.wqkv", grouped=False, paired=True)
    return [*top(run, "output"), *layers("layers", LAYER + attention)]


def _is_redundant(name: str, tensor: LazyTensor, config: Config) -> bool:
    return _RECOMPUTED.fullmatch(name) is not None


def _settings(files: SavedFiles) -> dict[str, Any]:
    """lingua nests the model's among those of the run."""
    parameters = files.json("params.json")
    return dict_at(parameters, "model") or parameters


def _saved_by_lingua(files: SavedFiles) -> bool:
    return files.checkpoint.format == "dcp" and any("params.json" in folder.names for folder in files.folders[:1])


_HEADS = ("output.weight", f"{_TIED_HEAD}.weight")
META = Trainer(
    "Meta",
    SIGN,
    ("llama", "mistral"),
    _rules,
    _HEADS,
    _is_redundant,
    saved=lambda files: files.has(r"consolidated\.\d\d\.pth"),
    settings=_settings,
)
LINGUA = META._replace(
    name="lingua",
    sign=regex(re.escape(_HEADS[1])),
    saved=_saved_by_lingua,
    shares_names=lambda other, *_, has_saved: other is META and has_saved,
)
GPT_FAST = Trainer(
    "gpt-fast",
    regex(r"layers\.\d+\.attention\.wqkv\.weight"),
    ("llama", "mistral", "qwen2"),
    _gpt_fast_rules,
    _HEADS,
    _is_redundant,
    saved=lambda files: files.has(r"model\.pth"),
    doubt=(
        "attention.wqkv has all of q, then k, then v in gpt-fast, and goes group by group in torchtitan. Nothing "
        "here says which wrote it. Pass --trainer gpt-fast or --trainer torchtitan."
    ),
)
