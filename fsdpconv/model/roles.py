"""What a tensor is probably for, going by its name. For where the model is not known: its class knows better."""

import re
from collections.abc import Iterable
from functools import lru_cache

from fsdpconv.regexes import regex

_EMBEDDING = regex(
    r"(^|\.)(embed_tokens|wte|word_embeddings|embed_in|shared|tok_embeddings|backbone\.embeddings)\.weight$"
)
_HEAD = regex(r"(^|\.)(lm_head|lm_head\.decoder|embed_out|predictions\.decoder|proj_out|vocab_projector)\.weight$")
_OTHER_MODALITY = regex(
    r"vision|visual|vpm|vit\.|image|audio|speech|talker|code|qformer|resampler|perceiver|projector\.\w+\.|connector|mtp"
)
_BUFFER = regex(
    r"(^|\.)(running_(mean|var)|num_batches_tracked|\w*inv_freq|position_ids|masked_bias|\w*mask|freqs\w*"
    r"|(attn|attention|crossattention)\.bias|_extra_state)$"
)
_LAYER = regex(r"(?:^|\.)(?:layers|layer|h|blocks)\.([0-9]{1,9})\.")


def _ends_as(pattern: re.Pattern[str], name: str) -> bool:
    """No match has over three steps, and a search from each of a name's letters is slow."""
    return _matches(pattern, tuple(name.rsplit(".", 3)[-3:]))


@lru_cache(1 << 12)
def _matches(pattern: re.Pattern[str], steps: tuple[str, ...]) -> bool:
    return pattern.search(".".join(steps)) is not None


def is_language_part(name: str) -> bool:
    return not _OTHER_MODALITY.search(name.replace("encoder", "").replace("decoder", ""))


def is_embedding(name: str) -> bool:
    return _ends_as(_EMBEDDING, name) and is_language_part(name)


def is_head(name: str) -> bool:
    return _ends_as(_HEAD, name) and is_language_part(name) and not _LAYER.search(name)


def is_buffer(name: str) -> bool:
    return _ends_as(_BUFFER, name)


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
