"""Tells LoRA from plain weights, and from PEFT's other methods, by the tensors' names."""

from collections.abc import Collection

from fsdpconv.errors import UnsupportedError
from fsdpconv.regexes import regex

_LORA = regex(r"\.lora_(A|B|a|b|embedding_A|embedding_B)(\.|$)|\.base_layer\.|\.modules_to_save\.")
# What the other methods call their tensors. A model may have such a word too, so these count only inside a PeftModel.
_OTHER_METHOD = regex(
    r"\.(adamss|adaption|beft|boft|bone|c3a|deft|delora|fourierft|frod|glora|gralora|hada|hira|hra|ia3|internal_xlora"
    r"|lily|ln_tuning|lokr|miss|oft|osf|paca|peanut|poly|psoft|pvera|randlora|road|shira|supertuning|tinylora"
    r"|unilora|vblora|vera|waveft)_\w+(\.|$)"
)
# AdaLoRA's singular values, and the LoRA of torchtune and others.
_OTHER_LORA = regex(r"\.(lora_E|lora_[ab]|lora_[AB](\.[^.]+)?(?<!\.weight)(?<!\.bias)$)(\.|$)")
_PROMPT = regex(r"^prompt_embeddings$|(^|\.)prompt_encoder\.\w+\.embedding(\.weight)?$")


def has_adapters(names: Collection[str]) -> bool:
    return any(_may_be_peft(name) and (_LORA.search(name) or _is_of_another_method(name)) for name in names)


def _may_be_peft(name: str) -> bool:
    """Much faster than the patterns, and false for nearly every name of a plain model."""
    return "lora_" in name or "base_" in name or "_to_save" in name or "prompt_e" in name


def _is_of_another_method(name: str) -> bool:
    is_inside = "base_model." in name and (_OTHER_METHOD.search(name) or ".trainable_tokens_" in name)
    return bool(is_inside or _PROMPT.search(name))


def refuse_other_methods(names: Collection[str]) -> None:
    for name in names:
        is_other = _OTHER_METHOD.search(name) and any(".base_layer." in each or "base_model." in each for each in names)
        if is_other or _OTHER_LORA.search(name) or _PROMPT.search(name):
            raise not_lora(f"{name} belongs to")


def not_lora(subject: str) -> UnsupportedError:
    return UnsupportedError(
        f"{subject} a kind of adapter that is not PEFT's LoRA, so it can be neither merged nor written as an adapter. "
        "--lora keep writes the tensors as they are."
    )
