"""From the names that transformers 5 keeps in memory to those that checkpoints are published under."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from fsdpconv.errors import DamagedError, UnsupportedError
from fsdpconv.model import families
from fsdpconv.model.config import Config
from fsdpconv.notes import Notes
from fsdpconv.readers.wrappers import uniquely
from fsdpconv.tensors.lazy import LazyTensor, Tensors
from fsdpconv.tensors.views import rows_of, unstack
from fsdpconv.text import plural
from fsdpconv.transforms import torchtitan


@dataclass(frozen=True)
class Family:
    renames: tuple[tuple[str, str], ...] = ()
    """Regular expressions and replacements, applied in order."""
    experts: tuple[str, str, str] | None = None
    """What each expert's gate, up and down projections are called."""


_PROJECTIONS = Family(experts=("gate_proj", "up_proj", "down_proj"))
_LLAVA = Family(
    (
        (r"^model\.language_model\.", "language_model.model."),
        (r"^lm_head\.", "language_model.lm_head."),
        (r"^model\.(vision_tower|multi_modal_projector)\.", r"\1."),
        # CLIP and SigLIP towers lost this level in memory, and save_pretrained does not always restore it.
        (r"^vision_tower\.(?=(embeddings|encoder|pre_layrnorm|post_layernorm|head)\.)", "vision_tower.vision_model."),
    )
)
_QWEN_VL = Family(((r"^model\.language_model\.", "model."), (r"^model\.visual\.", "visual.")))
FAMILIES = {
    "mixtral": Family(((r"\.mlp\.", ".block_sparse_moe."),), ("w1", "w3", "w2")),
    "qwen2_moe": _PROJECTIONS,
    "qwen3_moe": _PROJECTIONS,
    "deepseek_v3": _PROJECTIONS,
    "llava": _LLAVA,
    "gemma3": _LLAVA,
    "qwen2_vl": _QWEN_VL,
    "qwen2_5_vl": _QWEN_VL,
    "gpt_neox": Family(((r"^lm_head\.", "embed_out."),)),
}
_FUSED = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)(.*)")
_ONLY_5 = "only transformers 5 may load the result"


def published_name(name: str, config: Config | None) -> str:
    for pattern, replacement in FAMILIES.get(config.model_type if config else "", Family()).renames:
        name = re.sub(pattern, replacement, name)
    return name


def to_hub(tensors: Tensors, config: Config | None, notes: Notes, *, published: bool = False) -> Tensors:
    """`published` says that the tensors come from a folder that save_pretrained wrote."""
    if torchtitan.is_titan(tensors):
        return torchtitan.to_hub(tensors, config, notes)
    if config is None:
        if any(".experts." in name and _FUSED.match(name) for name in tensors):
            notes.warn(f"The experts are fused and there is no config to unfuse them by, so {_ONLY_5}. Pass --model.")
        return tensors
    family = FAMILIES.get(config.model_type)
    if family is None:
        if not published and families.is_renamed(config.model_type):
            notes.warn(
                f"transformers 5 renames {config.model_type} weights in memory, and the names stay as stored here. "
                f"If it trained this model, {_ONLY_5}: load it there, and call save_pretrained."
            )
        return tensors
    result = uniquely(
        (name, new_name, part)
        for name, tensor in tensors.items()
        for new_name, part in _unfused(published_name(name, config), tensor, family, config)
    )
    if changed := sum(name not in result for name in tensors):
        notes.tell(f"Gave {plural(changed, 'tensor')} the published names of {config.model_type}.")
    return result


def quietly(tensors: Tensors, config: Config | None) -> Tensors:
    """The published names, for comparing."""
    return to_hub(tensors, config, Notes(quiet=True))


def _unfused(name: str, tensor: LazyTensor, family: Family, config: Config) -> Iterator[tuple[str, LazyTensor]]:
    match = family.experts and _FUSED.match(name)
    if not (match and family.experts):
        yield name, tensor
        return
    prefix, kind, suffix = match.groups()
    if suffix:
        raise UnsupportedError(f"{name} belongs to fused experts, and cannot be split among them. Use --names stored.")
    width, (gate, up, down) = config.number("hidden_size"), family.experts
    sound = len(tensor.shape) == 3 and tensor.numel and (kind == "down_proj" or tensor.shape[1] % 2 == 0)
    if not sound or width not in (None, tensor.shape[1 if kind == "down_proj" else 2]):
        raise DamagedError(
            f"{name} has the shape {list(tensor.shape)}, which contradicts config.json from {config.origin}."
        )
    for number, expert in enumerate(unstack(tensor)):
        if kind == "down_proj":
            yield f"{prefix}.{number}.{down}.weight", expert
        else:
            half = expert.shape[0] // 2
            yield f"{prefix}.{number}.{gate}.weight", rows_of(expert, 0, half)
            yield f"{prefix}.{number}.{up}.weight", rows_of(expert, half, half)
