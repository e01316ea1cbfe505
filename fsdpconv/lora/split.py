"""Sorts a PEFT model's tensors into adapters and base weights."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property

from fsdpconv.errors import DamagedError, UnsupportedError
from fsdpconv.lora.methods import refuse_other_methods
from fsdpconv.model import roles
from fsdpconv.names.patterns import matching
from fsdpconv.names.templates import folded
from fsdpconv.regexes import regex
from fsdpconv.tensors.lazy import LazyTensor, Tensors
from fsdpconv.text import some

PREFIX = "base_model.model."
TOKENS = "token_adapter.trainable_tokens_delta"
_INNER = ".base_layer"
# In memory an adapter's name is in each of these; in adapter_model.safetensors it is not.
_FACTOR_PATTERNS = [
    regex(r"(?P<module>.+)\.(?P<kind>lora_[AB])(\.(?P<adapter>[^.]+))?(?P<leaf>\.weight|\.bias)"),
    regex(r"(?P<module>.+)\.(?P<kind>lora_monteclora_sampler)(\.(?P<adapter>[^.]+))?(?P<leaf>\.[^.]+)"),
    regex(r"(?P<module>.+)\.(?P<kind>lora_\w+)(\.(?!weight$)(?P<adapter>[^.]+))?(\.weight)?(?P<leaf>)"),
]
_TOKENS = regex(rf"(.+)\.{TOKENS}(?:\.([^.]+))?")
_SAVED = regex(r"(.+)\.modules_to_save\.(.+)")
_FROZEN = regex(r"\.(token_adapter\.base_layer|base_layer|original_module)(?=\.)")


@dataclass
class Target:
    """The adapter of one module, or of one of its parameters. `factors` are named as in an adapter file."""

    path: str
    """The module's name. PEFT wraps it once more for each further parameter, which adds `.base_layer` each time."""
    factors: Tensors

    @property
    def name(self) -> str:
        return self.path.replace(_INNER, "")

    @property
    def depth(self) -> int:
        return self.path.count(_INNER)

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
    def magnitude(self) -> LazyTensor | None:
        return self.factors.get("lora_magnitude_vector")

    @property
    def rank(self) -> int:
        """For a stack of experts, that of all together."""
        return self.down.shape[0]


@dataclass
class PeftTensors:
    """Names are the base model's, behind whatever prefix a wrapper has put before them."""

    targets: list[Target] = field(default_factory=list)
    base: Tensors = field(default_factory=dict)
    """The tensors that are no part of an adapter."""
    base_paths: dict[str, str] = field(default_factory=dict)
    """What PEFT calls those of `base` that it has wrapped, and so has frozen."""
    saved: Tensors = field(default_factory=dict)
    """The trained copies of `modules_to_save`."""
    saved_modules: set[str] = field(default_factory=set)
    tokens: Tensors = field(default_factory=dict)
    """By module, the trained rows of `trainable_token_indices`."""
    wrappers: set[str] = field(default_factory=set)
    """What stands before each PeftModel's names. Empty for an adapter that was put straight into a model."""
    is_as_in_memory: bool = False
    """Whether the names have the adapter's own in them, and so mark every copy of `modules_to_save`."""
    stored_names: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """For each module, the stored tensors that adapt it; for each tensor, those that hold it."""

    @cached_property
    def adapted_modules(self) -> dict[str, list[Target]]:
        modules = defaultdict(list)
        for target in self.targets:
            modules[target.name].append(target)
        return dict(modules)

    @cached_property
    def holds_base(self) -> bool:
        """An adapter alone may bring embeddings, a head and biases, but not the weights of its other targets."""
        held = {name.rpartition(".")[0] for name in self.base if not name.endswith(".bias")}
        layers = [
            target.name
            for target in self.targets
            if not (
                target.is_embedding or is_of_vocabulary(f"{target.name}.weight") or ".lm_head." in f".{target.name}"
            )
        ]
        if layers:
            return 2 * len(held.intersection(layers)) > len(set(layers))
        # In an adapter's file, nothing marks the copies of `modules_to_save`. They are of a few kinds at most.
        kinds = {folded(name) for name in self.base if roles.layer_of(name) is not None and name.endswith(".weight")}
        return len(kinds) > (0 if self.is_as_in_memory else 3)

    def origins_of(self, name: str) -> tuple[str, ...]:
        return (*self.stored_names.get(name, ()), *self.stored_names.get(name.rpartition(".")[0], ()))


def is_of_vocabulary(name: str) -> bool:
    return roles.is_embedding(name) or roles.is_head(name)


def split_peft(tensors: Tensors) -> PeftTensors:
    refuse_other_methods(tensors)
    sorter = _Sorter(_adapter_name(tensors))
    for stored, tensor in tensors.items():
        sorter.add(stored, tensor)
    return sorter.finish()


def _match_factor(name: str) -> re.Match[str] | None:
    matches = (pattern.fullmatch(name) for pattern in _FACTOR_PATTERNS)
    return next(filter(None, matches), None) if ".lora_" in name else None


def _adapter_name(tensors: Tensors) -> str | None:
    """None if PEFT has taken it out of the names, as it does for saving."""
    names = sorted({match["adapter"] for match in map(_match_factor, tensors) if match and match["adapter"]})
    if len(names) > 1:
        raise UnsupportedError(
            f"The checkpoint holds several adapters ({some(names)}), and which were active is not stored. Use --lora "
            f"keep, or leave one by excluding the others: {_exclusions(names[-1], tensors)}."
        )
    return names[0] if names else None


def _exclusions(adapter: str, tensors: Tensors) -> str:
    """An adapter may be named as a module is, so the patterns say what stands before its name."""
    owners = ("lora_*", "modules_to_save", "trainable_tokens_delta")
    globs = [f"*.{owner}.{adapter}{end}" for owner in owners for end in (".*", "")]
    return " ".join(f"--exclude '{glob}'" for glob in globs if matching(glob, tensors))


class _Sorter:
    def __init__(self, adapter: str | None) -> None:
        self._adapter, self._peft = adapter, PeftTensors(is_as_in_memory=adapter is not None)
        self._factors: dict[str, Tensors] = defaultdict(dict)
        self._plain: Tensors = {}

    def add(self, stored: str, tensor: LazyTensor) -> None:
        peft = self._peft
        wrapper, is_in_peft_model, rest = f".{stored}".partition(f".{PREFIX}")
        while rest.startswith(PREFIX):  # get_peft_model was called on a PeftModel.
            rest = rest.removeprefix(PREFIX)
        name = f"{wrapper}.{rest}"[1:] if is_in_peft_model else stored
        if match := _match_factor(name):
            self._factors[match["module"]][match["kind"] + match["leaf"]] = tensor
            key = match["module"].replace(_INNER, "")
            if is_in_peft_model:
                peft.wrappers.add(wrapper[1:])
        elif match := _TOKENS.fullmatch(name):
            peft.tokens[key := match[1]] = tensor
        elif match := _SAVED.fullmatch(name):
            key = self._add_saved(match[1], match[2], tensor)
        elif (key := _FROZEN.sub("", name)) != name:
            peft.base[key], peft.base_paths[key] = tensor, name
        else:
            self._plain[key] = tensor
        peft.stored_names[key].append(stored)

    def _add_saved(self, module: str, rest: str, tensor: LazyTensor) -> str:
        if self._adapter and not rest.startswith(f"{self._adapter}."):
            raise UnsupportedError(
                f"{module} was also trained for the adapter '{rest.partition('.')[0]}'. Leave that out with --exclude."
            )
        name = f"{module}.{rest.partition('.')[2] if self._adapter else rest}"
        self._peft.saved[name] = tensor
        self._peft.saved_modules.add(module)
        return name

    def finish(self) -> PeftTensors:
        peft = self._peft
        if not self._factors:
            raise UnsupportedError("This is a PEFT model without LoRA tensors. Use --lora keep to write it as stored.")
        for name, tensor in self._plain.items():
            # Beside an `original_module`, PEFT saves the trained tensor under the plain name.
            is_trained = name in peft.base_paths or name in peft.saved
            (peft.saved if is_trained else peft.base).setdefault(name, tensor)
        peft.targets = [_with_both_factors(Target(path, members)) for path, members in self._factors.items()]
        return peft


def _with_both_factors(target: Target) -> Target:
    pair = {"lora_embedding_A", "lora_embedding_B"} if target.is_embedding else {"lora_A.weight", "lora_B.weight"}
    if not pair <= target.factors.keys():
        raise DamagedError(
            f"{target.name} has only {some(target.factors)} of its LoRA pair. The other half was not saved."
        )
    return target


def require_shared_rank(target: Target) -> None:
    if min(len(target.down.shape), len(target.up.shape)) < 2 or not target.rank or target.up.shape[1] != target.rank:
        raise DamagedError(
            f"The LoRA matrices of {target.name} are {list(target.down.shape)} and {list(target.up.shape)}, "
            "which share no rank. They are probably one rank's shards, saved as if whole. For BD-LoRA, pass "
            "--lora-config."
        )
