"""Parameters that were saved while they were sharded."""

from fsdpconv.codes import Code
from fsdpconv.errors import DamagedError
from fsdpconv.regexes import regex
from fsdpconv.tensors.lazy import Tensors

_MATRIX = regex(r"(^|\.)(embed_tokens|wte|lm_head|[qkvo]_proj|query_key_value|c_attn)\.weight$")


def refuse_fragments(tensors: Tensors) -> None:
    """Refuse the 1-D pieces that parameters are while FSDP1 has them sharded."""
    flattened = [
        name
        for name, tensor in tensors.items()
        if len(tensor.shape) == 1 and ((not tensor.numel and name.endswith(".weight")) or _MATRIX.search(name))
    ]
    if flattened:
        raise DamagedError(
            f"{flattened[0]} has the shape {list(tensors[flattened[0]].shape)}: these are one rank's flattened "
            "fragments, as left by saving the inner model under FSDP's use_orig_params=True (or DeepSpeed ZeRO-3). "
            "The other ranks' values are not in this file. Next time call state_dict() on the FSDP wrapper, on every "
            "rank, and pass the result to save_pretrained(state_dict=...).",
            Code.FRAGMENTS,
        )
