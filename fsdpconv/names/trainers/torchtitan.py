"""torchtitan's models, in the spellings of its releases from 0.1 to 0.4. It began with Meta's names."""

from collections.abc import Iterator

from fsdpconv.errors import parsing
from fsdpconv.model.config import Config
from fsdpconv.names.ops import Expect, Join, Unfold
from fsdpconv.names.rules import Rule, rule
from fsdpconv.names.settings import Pair, report_differences
from fsdpconv.names.trainer import LLAMA_ENDS, SavedRun, Trainer, layers, modules, vocabulary
from fsdpconv.names.trainers.torchtitan_layers import DEEPSEEK, layer_rules
from fsdpconv.regexes import regex
from fsdpconv.tensors.lazy import LazyTensor, Tensors

_SIGN = regex(
    r"layers\.\d+\.(attention\.(qkv_linear\.\w+|q_norm|wkv_a)\.weight|feed_forward\.w13\.weight"
    r"|(moe|feed_forward)\.router\.gate\.weight|(attention|attn)\.in_proj_q\.weight)"
)
_RECOMPUTED = regex(r"freqs_cis|rope_cache|(mtp_)?layers\.\d+\.(moe|feed_forward)\.(router\.)?tokens_per_expert(_E)?")
_EXPERT_BIAS = regex(r"layers\.\d+\.(moe|feed_forward)\.(router\.)?expert_bias(_E)?")
_PREDICTION_LAYER = regex(r"mtp_layers\.([0-9]{1,3})\.")
_WITH_TOWER = ("llama4", "qwen3_5", "qwen3_5_moe")


def _rules(run: SavedRun) -> list[Rule]:
    vision, run = run.config.fields.get("vision_config"), run.of_text_side()
    family = run.config.model_type.removesuffix("_text")
    report_differences(_what_its_models_compute(run.config, family), run)
    layer = layer_rules(run.config, family)

    # Without a tower, the result is the language model alone.
    has_tower = isinstance(vision, dict) and any(name.startswith("vision_encoder.") for name in run.tensors)
    text = "model.language_model" if has_tower else "model"
    ends = (f"{text}.embed_tokens", LLAMA_ENDS[1])
    rules = [each for head in ("output", "lm_head") for each in vocabulary(run, ("tok_embeddings", head), ends)]
    rules = [*dict.fromkeys(rules), *modules({"norm": f"{text}.norm"}), *layers("layers", layer, f"{text}.layers")]

    predicting = modules({"enorm": "enorm", "hnorm": "hnorm", "eh_proj": "eh_proj", "mtp_norm": "shared_head.norm"})
    for number in sorted({int(match[1]) for match in map(_PREDICTION_LAYER.match, run.tensors) if match}):
        published = f"model.layers.{(run.config.number('num_hidden_layers') or 0) + number}"
        rules += [each.within(f"mtp_layers.{number}", published) for each in (*predicting, *layer)]
    if has_tower and isinstance(vision, dict):
        rules += [each.within("vision_encoder", "model.visual") for each in _tower(vision)]
    return rules


def _what_its_models_compute(config: Config, family: str) -> Iterator[Pair]:
    """It stores no settings. These are fixed in its code, and change no shape."""
    fields = config.fields
    if family in DEEPSEEK:
        yield Pair("complex_rope", True, "rope_interleave", fields.get("rope_interleave", True))
    if family != "llama4":
        return
    yield Pair("qk_norm", False, "use_qk_norm", fields.get("use_qk_norm", True))
    # If some of its layers have no RoPE, they are every nth from the first. transformers' are every fourth, up to it.
    depth, interval = config.number("num_hidden_layers") or 0, config.number("no_rope_layer_interval") or 4
    stated = fields.get("no_rope_layers") or [int((number + 1) % interval != 0) for number in range(depth)]
    if isinstance(stated, list) and not all(stated):
        step = next((number for number, has_rope in enumerate(stated) if number and not has_rope), depth)
        step = max(2, step + bool(stated[0]))
        yield Pair(
            "RoPE in all layers, or every_n_layers_nope",
            step,
            "no_rope_layers",
            stated,
            [int(number % step != 0) for number in range(len(stated))],
        )
        yield Pair(
            "temperature_tuning", False, "attn_temperature_tuning", bool(fields.get("attn_temperature_tuning", 1))
        )


def _tower(vision: dict[str, int]) -> list[Rule]:
    """Qwen3.5's. Its patches go through a linear layer, where transformers has a convolution."""
    with parsing("config.json"):
        size, frames = int(vision.get("patch_size", 16)), int(vision.get("temporal_patch_size", 2))
    block = modules({name: name for name in ("norm1", "norm2", "attn.proj", "mlp.linear_fc1", "mlp.linear_fc2")})
    block += [
        rule((f"attn.w{letter}.{leaf}" for letter in "qkv"), f"attn.qkv.{leaf}", Join(0, (1, 1, 1)))
        for leaf in ("weight", "bias")
    ]
    return [
        rule("patch_embed.weight", "patch_embed.proj.weight", Expect((-1, -1)), Unfold(1, (-1, frames, size, size))),
        rule("patch_embed.bias", "patch_embed.proj.bias"),
        rule("pos_embed", "pos_embed.weight"),
        *modules({f"merger.{name}": f"merger.{name}" for name in ("norm", "linear_fc1", "linear_fc2")}),
        *layers("layers", block, "blocks"),
    ]


def _is_redundant(name: str, tensor: LazyTensor, config: Config) -> bool:
    """Any of its routers may have a bias that balances the load. Of transformers' models here, only DeepSeek's do."""
    if _EXPERT_BIAS.fullmatch(name):
        return config.model_type not in DEEPSEEK and not any(tensor.read())
    return _RECOMPUTED.fullmatch(name) is not None


def _shares_names(other: Trainer, tensors: Tensors, config: Config | None, *, has_saved: bool) -> bool:
    """Its Llama may have exactly Meta's names, or gpt-fast's. Meta's code has no Qwen."""
    is_qwen = other.name == "Meta" and config is not None and config.model_type in ("qwen3", "qwen3_moe")
    return other.name in ("Meta", "gpt-fast") and (has_saved or is_qwen or "lm_head.weight" in tensors)


TORCHTITAN = Trainer(
    "torchtitan",
    _SIGN,
    ("llama", "qwen3", "qwen3_moe", "gpt_oss", *DEEPSEEK, *_WITH_TOWER, *(f"{name}_text" for name in _WITH_TOWER)),
    _rules,
    ("output.weight", "lm_head.weight"),
    _is_redundant,
    saved=lambda files: "train_state" in files.keys,
    shares_names=_shares_names,
)
