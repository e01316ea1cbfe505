"""Our tensors beside the base model's."""

from collections.abc import Collection

from fsdpconv.model import roles
from fsdpconv.tensors.lazy import Tensors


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
