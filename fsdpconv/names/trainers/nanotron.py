"""nanotron's Llama and Qwen2."""

from fsdpconv.errors import AmbiguousError
from fsdpconv.names.attention_settings import UNSCALED, Setting, compare_scaling, compare_theta, compare_windows
from fsdpconv.names.ops import Split
from fsdpconv.names.rules import Rule, rule
from fsdpconv.names.settings import Pair, Words, report_differences, unsupported, validate_settings
from fsdpconv.names.trainer import LLAMA_ENDS, Attention, SavedRun, Trainer, modules, vocabulary, without_padding
from fsdpconv.regexes import regex

_EMBEDDING, _HEAD = "model.token_position_embeddings.pp_block.token_embedding", "model.lm_head.pp_block"


def _rules(run: SavedRun) -> list[Rule]:
    settings, config = run.settings, run.config
    validate_settings(run, Words("num_attention_heads", "num_key_value_heads", epsilon="rms_norm_eps"))
    for name in ("no_rope_layer", "rope_seq_len_interpolation_factor"):
        if settings.get(name):
            raise unsupported(name, settings[name])
    report_differences(
        [Pair("hidden_act", settings.get("hidden_act"), "hidden_act", config.fields.get("hidden_act"))], run
    )
    compare_theta(run, Setting("rope_theta", settings.get("rope_theta")))
    if settings:  # Its config has a `rope_scaling`, which its models do not read.
        compare_scaling(run, Setting("rope_scaling", "none in effect", UNSCALED))
        compare_windows(
            run,
            "sliding_window_size",
            [settings.get("sliding_window_size")] * (config.number("num_hidden_layers") or 0),
        )
    elif not run.is_named:
        raise AmbiguousError(
            "Only nanotron's model_config.json says how RoPE pairs the rows of q and k. Put that file back beside the "
            "`model` folder. If the run had rope_interleaved=false, you can also pass --trainer nanotron."
        )

    # Before it had that field, its RoPE always rotated neighbouring rows together.
    is_paired = bool(settings and settings.get("rope_interleaved", True))
    layer = Attention.of(config).fused("attn.qkv_proj", grouped=False, paired=is_paired)
    layer += modules({"attn.o_proj": "self_attn.o_proj"})
    layer += modules({name: name for name in ("mlp.down_proj", "input_layernorm", "post_attention_layernorm")})
    layer.append(rule("mlp.gate_up_proj.weight", ("mlp.gate_proj.weight", "mlp.up_proj.weight"), Split(0)))
    ends = vocabulary(run, (_EMBEDDING, _HEAD), LLAMA_ENDS, without_padding(run, _EMBEDDING))
    ends += modules({"model.final_layer_norm.pp_block": "model.norm"})
    return ends + [each.within("model.decoder.{n}.pp_block", "model.layers.{n}") for each in layer]


NANOTRON = Trainer(
    "nanotron",
    regex(r"model\.decoder\.\d+\.pp_block\.attn\.o_proj\.weight"),
    ("llama", "qwen2"),
    _rules,
    (f"{_HEAD}.weight",),
    settings=lambda files: files.json("model_config.json"),
)
