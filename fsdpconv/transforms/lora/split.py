"""Sorts a PEFT model's tensors into adapters and base weights."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from fsdpconv.errors import DamagedError, UnsupportedError
from fsdpconv.model import roles
from fsdpconv.readers.slices import module_path
from fsdpconv.tensors.lazy import LazyTensor, Tensors
from fsdpconv.text import some

PREFIX = "base_model.model."
_SIGN = re.compile(r"\.lora_(A|B|a|b|embedding_A|embedding_B)(\.|$)|\.base_layer\.|\.modules_to_save\.")
# In memory an adapter's name follows each part; in adapter_model.safetensors it does not.
_MATRIX = re.compile(r"(.+)\.(lora_[AB])(?:\.([^.]+))?\.(weight|bias)")
_VECTOR = re.compile(r"(.+)\.(lora_embedding_[AB]|lora_magnitude_vector)(?:\.(?!weight$)([^.]+))?(?:\.weight)?")
_SAVED = re.compile(r"(.+)\.modules_to_save\.([^.]+)\.(.+)")
_UNKNOWN = re.compile(r"\.(lora_\w+|ia3_l|trainable_tokens_\w+|token_adapter|hada_\w+|lokr_\w+|oft_\w+|vera_\w+)(\.|$)")


@dataclass
class Target:
    """One module's adapter. `factors` are named as in an adapter file, such as `lora_A.weight`."""

    name: str
    factors: Tensors

    @property
    def is_embedding(self) -> bool:
        return "lora_embedding_A" in self.factors

    @property
    def down(self) -> LazyTensor:
        return self.factors["lora_embedding_A" if self.is_embedding else "lora_A.weight"]

    @property
    def up(self) -> LazyTensor:
        return self.factors["lora_embedding_B" if self.is_embedding else "lora_B.weight"]

    @property
    def rank(self) -> int:
        return self.down.shape[0]


@dataclass
class PeftTensors:
    targets: dict[str, Target] = field(default_factory=dict)
    base: Tensors = field(default_factory=dict)
    """The tensors that are no part of an adapter, under the base model's names."""
    saved: Tensors = field(default_factory=dict)
    """The trained copies of `modules_to_save`, under the base model's names."""
    saved_modules: set[str] = field(default_factory=set)
    stored_names: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """For each tensor of the base model, the stored ones that hold or adapt it."""

    @property
    def model_names(self) -> list[str]:
        """The base model's names for everything that is stored or adapted here."""
        return [*(f"{module}.weight" for module in self.targets), *self.base, *self.saved]

    @property
    def holds_base(self) -> bool:
        """An adapter alone may bring embeddings, a head and biases, but no targeted layer's weight."""
        layers = [n for n in self.targets if not (roles.is_embedding(f"{n}.weight") or roles.is_head(f"{n}.weight"))]
        if layers:
            return any(
                f"{name}.{leaf}" in self.base for name in layers for leaf in ("weight", "qweight", "weight_packed")
            )
        return any(roles.layer_of(name) is not None and name.endswith(".weight") for name in self.base)


def has_adapters(tensors: Tensors) -> bool:
    return any(
        ("lora_" in name or "base_layer" in name or "_to_save" in name) and _SIGN.search(name) for name in tensors
    )


def split_peft(tensors: Tensors) -> PeftTensors:
    peft = PeftTensors()
    factors: dict[str, Tensors] = defaultdict(dict)
    adapters: set[str | None] = set()
    for stored, tensor in tensors.items():
        role, module, leaf, adapter = _parse(stored)
        adapters.add(adapter)
        model_leaf = leaf if role != "factor" else "bias" if leaf.endswith("bias") else "weight"
        peft.stored_names[module_path(module, model_leaf)].append(stored)
        if role == "factor":
            factors[module][leaf] = tensor
        elif role == "saved":
            peft.saved[f"{module}.{leaf}"] = tensor
            peft.saved_modules.add(module)
        else:
            peft.base[module_path(module, leaf)] = tensor
    if len(named := sorted(filter(None, adapters))) > 1:
        raise UnsupportedError(
            f"The checkpoint holds several adapters ({some(named)}), and which were active is not stored. Use --lora "
            f"keep, or leave one for --lora adapter or merge by excluding the others: --exclude '*.{named[-1]}*'."
        )
    if not factors:
        raise UnsupportedError("This is a PEFT model without LoRA tensors. Use --lora keep to write it as stored.")
    peft.targets = {name: _checked(Target(name, members)) for name, members in factors.items()}
    return peft


class _Parsed(NamedTuple):
    role: Literal["factor", "saved", "base"]
    module: str
    leaf: str
    adapter: str | None = None


def _parse(stored: str) -> _Parsed:
    name = stored.replace(PREFIX, "", 1) if stored.startswith(PREFIX) or f".{PREFIX}" in stored else stored
    if match := _MATRIX.fullmatch(name):
        return _Parsed("factor", match[1], f"{match[2]}.{match[4]}", match[3])
    if match := _VECTOR.fullmatch(name):
        return _Parsed("factor", match[1], match[2], match[3])
    if match := _SAVED.fullmatch(name):
        return _Parsed("saved", match[1], match[3], match[2])
    if _UNKNOWN.search(name) or name.count(".base_layer.") > 1:
        raise UnsupportedError(f"{stored} belongs to a kind of adapter that is not PEFT's LoRA. Use --lora keep.")
    module, _, leaf = name.replace(".base_layer.", ".").replace(".original_module.", ".").rpartition(".")
    return _Parsed("base", module, leaf)


def _checked(target: Target) -> Target:
    pair = {"lora_embedding_A", "lora_embedding_B"} if target.is_embedding else {"lora_A.weight", "lora_B.weight"}
    if not pair <= target.factors.keys():
        raise DamagedError(
            f"{target.name} has only {some(target.factors)} of its LoRA pair. The other half was not saved."
        )
    if min(len(target.down.shape), len(target.up.shape)) < 2 or not target.rank or target.up.shape[1] != target.rank:
        raise DamagedError(
            f"The LoRA matrices of {target.name} are {list(target.down.shape)} and {list(target.up.shape)}, "
            "which share no rank. They are probably one rank's shards, saved as if whole."
        )
    return target
