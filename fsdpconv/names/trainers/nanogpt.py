"""nanoGPT has GPT-2's names, but its layers are nn.Linear, which stores the transpose of what Conv1D does."""

from typing import Any

from fsdpconv.model.config import Config
from fsdpconv.names.ops import Transpose, ZeroBias
from fsdpconv.names.rules import Rule, rule
from fsdpconv.names.saved_files import SavedFiles, dict_at
from fsdpconv.names.settings import Words, validate_settings
from fsdpconv.names.trainer import SavedRun, Trainer, layers, vocabulary, without_padding
from fsdpconv.readers.checkpoint import nested
from fsdpconv.regexes import regex
from fsdpconv.tensors.lazy import LazyTensor

_ENDS = ("transformer.wte", "lm_head")
_MASK = regex(r"transformer\.h\.\d+\.attn\.bias")


def _rules(run: SavedRun) -> list[Rule]:
    validate_settings(run, Words("n_head"))
    has_biases = "transformer.ln_f.bias" in run.tensors

    def module(name: str, *ops: Transpose) -> list[Rule]:
        weight, bias = f"{name}.weight", f"{name}.bias"
        if has_biases:
            return [rule(weight, weight, *ops), rule(bias, bias)]
        return [rule(weight, (weight, bias), *ops, ZeroBias())]

    if not has_biases:
        run.remarks.append("The model was trained without biases, and GPT-2 has them, so they are zeros.")
    if run.config.fields.get("activation_function", "gelu_new") != "gelu":
        run.remarks.append(
            "nanoGPT uses the exact GELU, and this config an approximation. For the same outputs to the last digits, "
            "add --set-config activation_function=gelu."
        )
    layer = [each for name in ("ln_1", "ln_2") for each in module(name)]
    layer += [
        each for name in ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj") for each in module(name, Transpose())
    ]
    top = [*vocabulary(run, _ENDS, _ENDS, without_padding(run, _ENDS[0])), *module("transformer.ln_f")]
    return [
        *top,
        rule("transformer.wpe.weight", "transformer.wpe.weight"),
        *layers("transformer.h", layer, "transformer.h"),
    ]


def _confirms(c_attn: LazyTensor, config: Config | None) -> bool:
    """Other models have these names too, so it takes GPT-2's config and a weight of (3 x width, width) to tell."""
    is_linear = len(c_attn.shape) == 2 and c_attn.shape[0] == 3 * c_attn.shape[1] > 0
    return config is not None and config.model_type == "gpt2" and is_linear


def _settings(files: SavedFiles) -> dict[str, Any]:
    values = files.checkpoint.values
    return dict_at(nested({path: values[path].load() for path in values if "model_args" in path}), "model_args")


def _is_redundant(name: str, tensor: LazyTensor, config: Config) -> bool:
    return _MASK.fullmatch(name) is not None


NANOGPT = Trainer(
    "nanoGPT",
    regex(r"transformer\.h\.0\.attn\.c_attn\.weight"),
    ("gpt2",),
    _rules,
    is_redundant=_is_redundant,
    saved=lambda files: {"model_args", "best_val_loss"} <= files.keys,
    settings=_settings,
    confirms=_confirms,
)
