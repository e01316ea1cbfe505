"""Our tensors beside the base model's."""

from collections.abc import Collection, Iterable

from fsdpconv.model import roles
from fsdpconv.model.config import Config
from fsdpconv.notes import Notes
from fsdpconv.tensors.lazy import Tensors
from fsdpconv.text import plural, some


def spelled_like(base: Tensors, names: Collection[str]) -> Tensors:
    """The base model's tensors, with the old spellings that transformers accepts brought in line with `names`."""
    if not any(name.endswith("LayerNorm.gamma") for name in names):
        base = {n.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias"): t for n, t in base.items()}
    # GPT-2 and others are published without the prefix of the class that adds the head.
    inner = [name.partition(".") for name in names]
    prefixes = [prefix for prefix, _, rest in inner if rest in base]
    if len(prefixes) > sum(name in base for name in names):
        return {name if roles.is_head(name) else f"{prefixes[0]}.{name}": tensor for name, tensor in base.items()}
    return base


def _worth_naming(names: Iterable[str], config: Config | None) -> list[str]:
    """Tied heads and old buffers come and go without changing the model."""
    tied = config is not None and config.ties_head
    return [name for name in names if not roles.is_buffer(name) and not (tied and roles.is_head(name))]


def missing_from(tensors: Tensors, base: Tensors, config: Config | None) -> list[str]:
    absent = [name for name in base if name not in tensors]
    tied = config is not None and config.ties_head and roles.main_embedding(tensors) is not None
    return [name for name in absent if not (tied and roles.is_head(name))]


def report_differences(tensors: Tensors, base: Tensors, config: Config | None, origin: str, notes: Notes) -> None:
    if absent := _worth_naming(missing_from(tensors, base, config), None):
        notes.warn(
            f"Missing {plural(len(absent), 'tensor')} that {origin} has, which would load as random: {some(absent)}. "
            "--fill-missing takes them from there."
        )
    if extra := _worth_naming((name for name in tensors if name not in base), config):
        notes.warn(f"Found {plural(len(extra), 'extra tensor')} that {origin} does not have: {some(extra)}.")
    reshaped = [
        f"{name} {list(tensor.shape)} against {list(base[name].shape)}"
        for name, tensor in tensors.items()
        if name in base and tensor.shape != base[name].shape and not (roles.is_embedding(name) or roles.is_head(name))
    ]
    if reshaped:
        notes.warn(f"Shapes differ from those in {origin}: {some(reshaped, 3)}.")
