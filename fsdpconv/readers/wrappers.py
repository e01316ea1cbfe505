"""Removes the names that FSDP, DDP, torch.compile and activation checkpointing add."""

from collections.abc import Iterable

from fsdpconv.errors import AmbiguousError
from fsdpconv.tensors.lazy import LazyTensor, Tensors

_WRAPPERS = {
    "_fsdp_wrapped_module",
    "_fpw_module",
    "_checkpoint_wrapped_module",
    "_orig_mod",
    "_forward_module",
    "_orig_module",
}
_DDP = "module."


def strip_wrappers(name: str) -> str:
    is_wrapped = name.startswith("_") or "._" in name
    return ".".join([step for step in name.split(".") if step not in _WRAPPERS]) if is_wrapped else name


def ddp_prefix(names: Iterable[str]) -> str:
    """A model may have a child named `module`, so the prefix counts only where every name has it."""
    stripped, prefix = [strip_wrappers(name) for name in names], ""
    while stripped and all(name.startswith(prefix + _DDP) for name in stripped):
        prefix += _DDP
    return prefix


def unwrapped(tensors: Tensors) -> Tensors:
    prefix = ddp_prefix(tensors)
    return uniquely((name, strip_wrappers(name).removeprefix(prefix), tensor) for name, tensor in tensors.items())


def uniquely(renamed: Iterable[tuple[str, str, LazyTensor]]) -> Tensors:
    """Collect (old name, new name, tensor), refusing two tensors that end with one name."""
    tensors: Tensors = {}
    origins: dict[str, str] = {}
    for old, new, tensor in renamed:
        if new in tensors:
            raise name_clash(origins[new], old, new)
        tensors[new], origins[new] = tensor, old
    return tensors


def name_clash(first: str, second: str, name: str) -> AmbiguousError:
    return AmbiguousError(
        f"{first} and {second} would both be named {name}. Leave one out with --exclude, or change --rename."
    )
