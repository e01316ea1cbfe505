"""Makes the tokenizer_config.json that transformers 5 has saved give the same ids and special tokens in 4."""

from typing import Any

_USUAL_TOKENS = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
_ONLY_IN_5 = ("TokenizersBackend", "PythonBackend")
# In 4 these classes build their post-processor anew, from flags that 5 does not save.
_ADDING_BY_FLAGS = ("Llama", "CodeLlama", "Gemma", "Cohere", "GPTNeoX")


def for_both_releases(settings: dict[str, Any], whole: dict[str, Any]) -> dict[str, Any]:
    """`whole` is tokenizer.json. What 4 has saved comes back as it is."""
    name, extra = settings.get("tokenizer_class"), settings.get("extra_special_tokens")
    if not ("backend" in settings or name in _ONLY_IN_5 or isinstance(extra, list)):
        return settings
    settings = dict(settings)
    kind, pieces = str(name).removesuffix("Fast").removesuffix("Tokenizer"), _around_a_text(whole.get("post_processor"))
    adds_start, adds_end = (bool(pieces) and "SpecialToken" in pieces[place] for place in (0, -1))
    if whole and kind in _ADDING_BY_FLAGS:
        settings = {"add_bos_token": adds_start, "add_eos_token": adds_end} | settings
    # Given this flag, Llama's class in 4 starts from a tokenizer.model, which 5 does not save. It is true by default.
    if kind == "Llama" and settings.get("add_prefix_space"):
        settings["add_prefix_space"] = None
    # 5 reads this flag, and does not save it.
    if (
        kind == "Llama"
        and isinstance(splitter := whole.get("pre_tokenizer"), dict)
        and splitter.get("prepend_scheme") == "always"
    ):
        settings.setdefault("legacy", True)
    lacks_prefix_space = kind == "Llama" and settings.get("add_prefix_space") is False
    if lacks_prefix_space:
        settings.setdefault("padding_side", "left")
    # The plain class runs tokenizer.json as it is. GPT-NeoX's in 5 forgets what it has added around a text.
    if whole and (name in _ONLY_IN_5 or lacks_prefix_space or (kind == "GPTNeoX" and (adds_start or adds_end))):
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
        # 4 would add token_type_ids, which generate() refuses.
        settings.setdefault("model_input_names", ["input_ids", "attention_mask"])

    # In 4, `extra_special_tokens` holds those with names of their own, such as `image_token`.
    if isinstance(extra, list):
        del settings["extra_special_tokens"]
        settings |= {"additional_special_tokens": extra} if extra else {}
    tokens = {key: value for key, value in settings.items() if key.endswith("_token") and isinstance(value, str)}
    if named := {key: token for key, token in tokens.items() if key.removesuffix("_token") not in _USUAL_TOKENS}:
        settings["extra_special_tokens"] = named | (extra if isinstance(extra, dict) else {})
    return settings


def _around_a_text(processor: Any) -> list[dict[str, Any]]:
    """The pieces of the post-processor's template: special tokens, and the text."""
    if not isinstance(processor, dict):
        return []
    steps = processor.get("processors") or [processor]
    pieces: Any = next((step["single"] for step in steps if isinstance(step, dict) and "single" in step), [])
    return [piece for piece in pieces if isinstance(piece, dict)] if isinstance(pieces, list) else []
