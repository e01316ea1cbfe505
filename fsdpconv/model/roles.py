"""What a tensor is probably for, going by its name. For where the model is not known: its class knows better."""

import re
from collections.abc import Iterable

from fsdpconv.regexes import regex

_EMBEDDINGS = ("embed_tokens", "wte", "word_embeddings", "embed_in", "shared", "tok_embeddings", "backbone.embeddings")
_HEADS = ("lm_head", "lm_head.decoder", "embed_out", "predictions.decoder", "proj_out", "vocab_projector")
_EMBEDDING_ENDS, _HEAD_ENDS = (tuple(f".{module}.weight" for module in each) for each in (_EMBEDDINGS, _HEADS))
_OTHER_MODALITY = regex(
    r"vision|visual|vpm|vit\.|image|audio|speech|talker|code|qformer|resampler|perceiver|projector\.\w+\.|connector|mtp"
)
_BUFFER = regex(
    r"running_(mean|var)|num_batches_tracked|\w*inv_freq|position_ids|masked_bias|\w*mask|freqs\w*|_extra_state"
)
_COMPUTED = regex(
    r"\.(\w*inv_freq|freqs_\w+|(rope|rotary\w*)\.freqs|(cos|sin)_cached|position_ids|masked_bias|num_batches_tracked"
    r"|\w*(attn|attention|causal|future)[._]mask|_extra_state)$"
)
_MASK_ENDS = (".attn.bias", ".attention.bias", ".crossattention.bias")
_LAYER = regex(r"(?:^|\.)(?:layers|layer|h|blocks)\.([0-9]{1,9})\.")


def is_language_part(name: str) -> bool:
    return not _OTHER_MODALITY.search(name.replace("encoder", "").replace("decoder", ""))


def is_embedding(name: str) -> bool:
    return f".{name}".endswith(_EMBEDDING_ENDS) and is_language_part(name)


def is_head(name: str) -> bool:
    return f".{name}".endswith(_HEAD_ENDS) and is_language_part(name) and not _LAYER.search(name)


def is_buffer(name: str) -> bool:
    if name.endswith(".weight"):  # As nearly all names do.
        return False
    return _BUFFER.fullmatch(name.rpartition(".")[2]) is not None or f".{name}".endswith(_MASK_ENDS)


def is_computed(name: str) -> bool:
    """Whether it is a buffer that models no longer save or never read. A pruning mask, for one, is not."""
    return _COMPUTED.search(f".{name}") is not None or f".{name}".endswith(_MASK_ENDS)


def is_statistic(name: str) -> bool:
    """Whether it is a buffer that training fills, unlike a mask or a table of frequencies."""
    return name.endswith(("running_mean", "running_var"))


def is_parameter(name: str) -> bool:
    """Whether the name is surely a parameter's."""
    return re.search(r"(weight|bias|flat_param|_proj)(_\w+)?$", name) is not None and not is_buffer(name)


def layer_of(name: str) -> int | None:
    match = _LAYER.search(name)
    return int(match[1]) if match else None


def main_embedding(names: Iterable[str]) -> str | None:
    """The token embedding that a head would be tied to, if that is clear."""
    found = [name for name in names if "weight" in name and is_embedding(name) and layer_of(name) is None]
    for preferred in ("", ".shared.", ".decoder."):
        if len(chosen := [name for name in found if preferred in f".{name}"]) == 1:
            return chosen[0]
    return None
