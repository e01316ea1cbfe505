"""Megatron Core's GPTModel and HybridModel, with every tensor whole, and the multimodal models built around them."""

from functools import partial

from fsdpconv.errors import AmbiguousError, UnsupportedError
from fsdpconv.names.ops import Regroup, Unstack
from fsdpconv.names.rules import Rule, rule
from fsdpconv.names.saved_files import SavedFiles
from fsdpconv.names.trainer import SavedRun, Trainer, layers, modules, vocabulary, without_padding
from fsdpconv.names.trainers.megatron_families import FAMILIES, MULTIMODAL, family_of
from fsdpconv.names.trainers.megatron_layers import TWINS, layer_rules, mlp
from fsdpconv.names.trainers.megatron_settings import stored_settings, validate_against_config
from fsdpconv.regexes import regex

_TEXT = "language_model."
_PREDICTION_LAYER = regex(r"(?:language_model\.)?mtp\.layers\.([0-9]{1,3})\.")
_LAYER = regex(r"(?:language_model\.)?decoder\.layers\.([0-9]{1,3})\.")
_FUSED_MLP = regex(r"(language_model\.)?(decoder|mtp)\..*\.linear_fc1\.weight[0-9]*")
_TENSOR_PARALLELISM = ("tensor_model_parallel_size", "expert_tensor_parallel_size")
_LEAVES = ("weight", "bias")


def _rules(run: SavedRun, *, is_swift: bool = False) -> list[Rule]:
    whole, run = run.config, run.of_text_side()
    family = family_of(run.config)
    validate_against_config(run, family)
    if family.has_gated_delta and not (is_swift or run.settings or run.is_named):
        raise AmbiguousError(
            "ms-swift stores the norm inside a gated delta net as it is, and Megatron's other trainers store it less "
            "one. Nothing here says which wrote it. Pass --trainer ms-swift or --trainer megatron."
        )
    _refuse_fused_slices(run)
    layer = layer_rules(run.config, family, is_swift=is_swift)

    # Without a tower, the result is the language model alone.
    stored, published = (
        (_TEXT, "model.language_model") if any(name.startswith(_TEXT) for name in run.tensors) else ("", "model")
    )
    embedding = f"{stored}embedding.word_embeddings"
    trim = without_padding(run, embedding, always=True)
    rules = vocabulary(run, (embedding, f"{stored}output_layer"), (f"{published}.embed_tokens", "lm_head"), trim)
    rules += modules({f"{stored}decoder.{name}": f"{published}.norm" for name in ("final_layernorm", "final_norm")})
    if f"{stored}decoder.final_norm.weight" in run.tensors or run.settings.get("hybrid_layer_pattern"):
        numbers = {int(match[1]) // 2 for match in map(_LAYER.match, run.tensors) if match}
        for number in sorted(numbers):
            rules += _in_halves(f"{stored}decoder.layers", number, f"{published}.layers.{number}", layer)
    else:
        rules += _stack(f"{stored}decoder.layers", f"{published}.layers", layer)
    for number in sorted({int(match[1]) for match in map(_PREDICTION_LAYER.match, run.tensors) if match}):
        rules += _prediction_layer(f"{stored}mtp.layers.{number}", number, layer, family.predicts_in, run)
    return rules + (_tower(whole.fields.get("vision_config") or {}) if stored else [])


def _refuse_fused_slices(run: SavedRun) -> None:
    """fsdp_dtensor takes the gate from up only under SwiGLU. Otherwise the rows of the two go rank by rank."""
    is_cut = any(run.settings.get(name) not in (None, 1) for name in _TENSOR_PARALLELISM)
    fused = next(filter(_FUSED_MLP.fullmatch, run.tensors), None)
    if fused and is_cut and run.settings.get("ckpt_format") == "fsdp_dtensor":
        raise UnsupportedError(
            f"In the fsdp_dtensor format, {fused} has its rows in an order that depends on the run's tensor "
            "parallelism. Load it in the training job, and save it with the torch_dist format."
        )


def _stack(stored: str, published: str, layer: list[Rule]) -> list[Rule]:
    """Layers that are all alike may be stacked along a first axis, under one name."""
    stacked = [each.within(stored, f"{published}.{{n}}")._replace(ops=(Unstack(), *each.ops)) for each in layer]
    return [*stacked, *layers(stored, layer, published)]


def _in_halves(stored: str, number: int, published: str, layer: list[Rule]) -> list[Rule]:
    """A HybridModel counts a layer's attention and its MLP as two layers."""
    is_second = (each.before[0].startswith(("mlp.", "pre_mlp_layernorm.")) for each in layer)
    return [
        each.within(f"{stored}.{2 * number + half}", published) for each, half in zip(layer, is_second, strict=True)
    ]


def _prediction_layer(stored: str, number: int, layer: list[Rule], place: str, run: SavedRun) -> list[Rule]:
    if place == "layers":
        top = inner = f"model.layers.{(run.config.number('num_hidden_layers') or 0) + number}"
        names = {"enorm": "enorm", "hnorm": "hnorm", "eh_proj": "eh_proj", "final_layernorm": "shared_head.norm"}
    elif place == "mtp" and number == 0:
        top, inner = "mtp", "mtp.layers.0"
        names = {
            "enorm": "pre_fc_norm_embedding",
            "hnorm": "pre_fc_norm_hidden",
            "eh_proj": "fc",
            "final_layernorm": "norm",
        }
    else:
        return []
    rules = modules({f"{stored}.{old}": f"{top}.{new}" for old, new in names.items()})
    for name in ("transformer_layer", "mtp_model_layer"):
        rules += [each.within(f"{stored}.{name}", inner) for each in layer]
        rules += _in_halves(f"{stored}.{name}.layers", 0, inner, layer)
    return rules


def _tower(vision: dict[str, object]) -> list[Rule]:
    """ms-swift and Megatron Bridge may keep transformers' own modules. The others rebuild Qwen's as `vision_model`."""
    parts = ("visual", "vision_tower", "multi_modal_projector")
    own = [rule(f"{holder}{name}.*", f"model.{name}.*") for holder in ("visual.", "") for name in parts]
    heads = vision.get("num_heads")
    if type(heads) is not int:
        return own

    block = modules({"self_attention.linear_proj": "attn.proj"})
    for leaf in _LEAVES:
        block += [
            rule(f"self_attention.linear_qkv.{leaf}", f"attn.qkv.{leaf}", Regroup(heads, 3)),
            rule(f"self_attention.linear_qkv.layer_norm_{leaf}", f"norm1.{leaf}"),
            rule(f"mlp.linear_fc1.layer_norm_{leaf}", f"norm2.{leaf}"),
        ]
    if "deepstack_visual_indexes" in vision or "num_position_embeddings" in vision:  # Qwen3-VL's, which has no gate.
        block += modules({f"mlp.linear_fc{number}": f"mlp.linear_fc{number}" for number in (1, 2)})
        merger = modules({"patch_norm": "norm", "linear_fc1": "linear_fc1", "linear_fc2": "linear_fc2"})
        ends = [each.within("merger", "merger") for each in merger]
        ends += _stack("decoder.deepstack_merger_list", "deepstack_merger_list", merger)
    else:
        block += mlp("mlp", "mlp")
        merger_mlp = {"projection.encoder.linear_fc1": "merger.mlp.0", "projection.encoder.linear_fc2": "merger.mlp.2"}
        ends = modules({"decoder.final_layernorm": "merger.ln_q"} | merger_mlp)
    ends += modules({name: name for name in ("patch_embed.proj", "pos_embed")})
    return own + [
        each.within("vision_model", "model.visual") for each in (*ends, *_stack("decoder.layers", "blocks", block))
    ]


def _saved_by_swift(files: SavedFiles) -> bool:
    """It stores its own arguments among Megatron's, and in args.json."""
    names = stored_settings(files).keys() | files.json("args.json").keys()
    return not names.isdisjoint(("swift_version", "tuner_type", "train_type", "mcore_model"))


MEGATRON = Trainer(
    "Megatron",
    regex(r"(language_model\.)?decoder\.layers\.(\d+\.)?self_attention\.(linear_proj|linear_qkv|out_proj)\.weight"),
    (*FAMILIES, *MULTIMODAL),
    _rules,
    ("output_layer.weight", f"{_TEXT}output_layer.weight"),
    settings=stored_settings,
    twins=TWINS,
)
MS_SWIFT = MEGATRON._replace(
    name="ms-swift",
    rules=partial(_rules, is_swift=True),
    saved=lambda files: files.has(r"iter_\d+|release|latest_checkpointed_iteration\.txt") and _saved_by_swift(files),
    shares_names=lambda other, *_, has_saved: other is MEGATRON and has_saved,
)
