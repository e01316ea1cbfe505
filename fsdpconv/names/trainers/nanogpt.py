"""nanoGPT has GPT-2's names, but its layers are nn.Linear, which stores the transpose of what Conv1D does."""

import re

from fsdpconv.names.ops import Transpose, ZeroBias
from fsdpconv.names.rules import Rule, rule
from fsdpconv.names.settings import Words, validate_settings
from fsdpconv.names.trainer import Run, Trainer, layers, vocabulary, without_padding
from fsdpconv.tensors.lazy import LazyTensor

_ENDS = ("transformer.wte", "lm_head")
_MASK = re.compile(r"transformer\.h\.\d+\.attn\.bias")


def _rules(run: Run) -> list[Rule]:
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


def is_upright(tensor: LazyTensor) -> bool:
    """Whether c_attn's weight is (3 x width, width)."""
    return len(tensor.shape) == 2 and tensor.shape[0] == 3 * tensor.shape[1] > 0


def _is_redundant(name: str, tensor: LazyTensor) -> bool:
    return _MASK.fullmatch(name) is not None


NANOGPT = Trainer(
    "nanoGPT", re.compile(r"transformer\.h\.0\.attn\.c_attn\.weight"), ("gpt2",), _rules, (), _is_redundant
)
