"""The LoRA of Megatron's trainers and of torchtune, put into PEFT's terms.

An adapter's `B` has a row for each of its layer's, so the trainer's rules cut and reorder it just as they do the layer.
Each of the parts then shares the layer's `A`: the adapter of a fused q, k and v becomes three adapters.
"""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from fsdpconv.errors import AmbiguousError, DamagedError, UnsupportedError, parsing
from fsdpconv.job import Job
from fsdpconv.lora.settings import Settings
from fsdpconv.lora.split import PREFIX
from fsdpconv.model.config import Config
from fsdpconv.names.naming import Naming
from fsdpconv.names.ops import Position, Regroup, ShapeMismatch, Split, Unstack
from fsdpconv.names.recognition import recognise
from fsdpconv.names.rules import Translation
from fsdpconv.names.trainers.megatron_settings import stored_settings
from fsdpconv.readers.megatron.joining import gated_delta_sizes
from fsdpconv.regexes import regex
from fsdpconv.tensors import views
from fsdpconv.tensors.lazy import LazyTensor, Tensors
from fsdpconv.weights import Weights


class Spelling(NamedTuple):
    trainer: str
    """Whose names the layers have."""
    factor: re.Pattern[str]
    """Its groups are the module, and which tensor of its adapter this is."""
    parts: tuple[str, ...]
    """What it calls A, B and DoRA's magnitudes."""


_MEGATRONS = r"(?:.*\.)?(?:decoder|mtp)\.layers\..*\.(?:linear_\w+|in_proj|out_proj|router)|(?:.*\.)?output_layer"
_SWIFT = Spelling("ms-swift", regex(rf"({_MEGATRONS})\.lora_([AB])\.default\.weight"), ("A", "B"))
_BRIDGE = Spelling("megatron", regex(rf"({_MEGATRONS})\.adapter\.(.+?)(?:\.weight)?"), ("linear_in", "linear_out"))
_TORCHTUNE = Spelling(
    "torchtune",
    regex(r"((?:.*\.)?layers\.[0-9]+\.(?:attn\.\w+_proj|mlp\.w[123])|output)\.(lora_[ab]|magnitude)(?:\.weight)?"),
    ("lora_a", "lora_b", "magnitude"),
)
_OF_PEFT = ("lora_A.default.weight", "lora_B.default.weight", "lora_magnitude_vector.default.weight")
_SAVED = ".modules_to_save.default."
_STACK_OF_LAYERS = regex(r"(.*decoder\.layers\.)(?![0-9])(.*)")
_STACK_OF_EXPERTS = regex(r"(.*\.experts\.)experts\.(?![0-9])(.*)")


def find_spelling(tensors: Tensors) -> Spelling | None:
    names = [name for name in tensors if ".lora_" in name or ".adapter." in name]
    return next((each for each in (_SWIFT, _BRIDGE, _TORCHTUNE) if any(map(each.factor.fullmatch, names))), None)


def stored_lora_settings(spelling: Spelling, job: Job) -> Settings:
    """torchtune writes an adapter_config.json, which is found as PEFT's is."""
    files = job.saved_files
    if spelling is _BRIDGE:
        alpha = files.yaml("run_config.yaml", "peft").get("alpha")
        return Settings({"lora_alpha": alpha, "use_rslora": False} if alpha else {}, "run_config.yaml")
    arguments = _megatrons_settings(job) if spelling is _SWIFT else {}
    fields = {name: arguments[name] for name in ("lora_alpha", "use_rslora") if name in arguments}
    return Settings(fields, "the run's arguments")


def in_terms_of_peft(weights: Weights, spelling: Spelling, job: Job) -> Weights:
    """As a PeftModel of the published model would hold them, with the base weights if those are there."""
    adapters: dict[str, dict[str, tuple[str, LazyTensor]]] = {}
    others: Tensors = {}
    for stored, tensor in weights.tensors.items():
        if match := spelling.factor.fullmatch(stored):
            if match[2] not in spelling.parts:
                raise _cannot(f"{stored} is of another kind of adapter than LoRA on a whole layer")
            for module, factor in _unstacked(match[1], tensor, 1 if match[2] == "magnitude" else 2):
                adapters.setdefault(module, {})[_OF_PEFT[spelling.parts.index(match[2])]] = stored, factor
        elif ".original_module." not in stored and not stored.endswith("_extra_state"):
            others[stored] = tensor
    for module, factors in adapters.items():
        if not factors.keys() >= set(_OF_PEFT[:2]):
            raise DamagedError(f"{module} has only one of its LoRA pair. The other half was not saved.")

    on_experts = {module.rpartition(".")[2] for module in adapters if ".experts." in module}
    if on_experts == {"linear_fc1"} and job.options.lora != "merge":
        raise UnsupportedError(
            "PEFT loads an adapter that is on the experts' first layers alone as zeros. Pass --lora merge."
        )

    # The rules are made for the layers' own names. Megatron keeps transformers' vision towers, with PEFT's names.
    plain = {name: name.replace(".base_layer.", ".").replace(_SAVED, ".") for name in others}
    rows = {
        name: each
        for module in adapters
        for name, each in _as_layer(module, adapters[module][_OF_PEFT[1]][1], spelling, weights.config, job)
    }
    naming = _naming({plain[name]: others[name] for name in others} | rows, spelling, weights, job)

    tensors: Tensors = {}
    origins: dict[str, tuple[str, ...]] = {}
    for is_saved in (False, True):
        stored_as = {plain[name]: name for name in others if (_SAVED in name) == is_saved}
        translation = _translated({name: others[stored] for name, stored in stored_as.items()}, naming)
        for name, tensor in translation.tensors.items():
            own = PREFIX + (_SAVED.join(name.rsplit(".", 1)) if is_saved else name)
            tensors[own], origins[own] = tensor, tuple(stored_as[each] for each in translation.sources_of(name))
    translation = _translated(rows, naming)
    for name, up in translation.tensors.items():
        modules = {source.rpartition(".weight")[0] for source in translation.sources_of(name)}
        if len(modules) > 1 or not name.endswith(".weight") or len(up.shape) != 2:
            raise _cannot(f"{min(modules)} is published as a part of {name}, which takes no such adapter")
        factors = dict(adapters[module := min(modules)])
        factors[_OF_PEFT[1]] = factors[_OF_PEFT[1]][0], up
        if magnitude := factors.get(_OF_PEFT[2]):  # It has a value for each row too.
            column = _translated({f"{module}.weight": views.reshape(magnitude[1], (magnitude[1].numel, 1))}, naming)
            factors[_OF_PEFT[2]] = magnitude[0], views.reshape(column.tensors[name], up.shape[:1])
        for leaf, (stored, factor) in factors.items():
            own = f"{PREFIX}{name.removesuffix('weight')}{leaf}"
            tensors[own], origins[own] = factor, (stored,)
    job.notes.tell(f"Mapped {naming.name}'s names, and its LoRA, to those of transformers and PEFT.")
    job.notes.add(naming.problems)
    return weights.remade(tensors, origins)


def _cannot(reason: str) -> UnsupportedError:
    return UnsupportedError(f"This adapter cannot be put into PEFT's terms: {reason}. --lora keep writes it as it is.")


def _naming(tensors: Tensors, spelling: Spelling, weights: Weights, job: Job) -> Naming:
    naming = recognise(tensors, weights.config, job.saved_files, spelling.trainer, lambda signs: False)
    if naming.obstacle:
        raise naming.obstacle
    if not naming.is_a_trainers:
        raise AmbiguousError("This LoRA is under a trainer's own names. Name the base model with --model, to map them.")
    return naming


def _translated(tensors: Tensors, naming: Naming) -> Translation:
    translation = naming.to_published(tensors)
    for name in translation.mismatched:
        raise DamagedError(f"The rows of {name} contradict config.json. Check --model.")
    for name in (*translation.unmatched, *translation.incomplete):
        raise _cannot(f"{name} has no counterpart in transformers' model")
    return translation


def _unstacked(module: str, tensor: LazyTensor, axes: int) -> Iterator[tuple[str, LazyTensor]]:
    """Megatron stacks the adapters of all layers, and of all experts, as it does their weights."""
    for pattern, joint in ((_STACK_OF_LAYERS, "{}{}.{}"), (_STACK_OF_EXPERTS, "{}local_experts.{}.{}")):
        if (match := pattern.fullmatch(module)) and len(tensor.shape) > axes and tensor.numel:
            for (_, (number,)), member in Unstack().apply({Position(0): tensor}).items():
                yield from _unstacked(joint.format(match[1], number, match[2]), member, axes)
            return
        if match:
            raise _cannot(f"{module} has one adapter for several layers or experts, and does not say for which")
    if len(tensor.shape) != axes:
        raise _cannot(f"the adapter of {module} has the shape {list(tensor.shape)}")
    yield module, tensor


def _as_layer(
    module: str, up: LazyTensor, spelling: Spelling, config: Config | None, job: Job
) -> Iterator[tuple[str, LazyTensor]]:
    """`B` as the checkpoint would hold its layer's weight.

    Under tensor parallelism, each rank has its rows of every part of a fused layer. Megatron puts the parts back
    together when it saves the layer, but the trainers do not always do that for the adapter.
    """
    is_experts_output = spelling is _BRIDGE and ".experts." in module and module.endswith(".linear_fc2")
    if is_experts_output and _tensor_parallelism(module, job) > 1:
        raise _cannot(f"under tensor parallelism, what Bridge's adapter of {module} computes is not B times A")
    is_delta = module.endswith(".in_proj") and config is not None
    if not (is_delta or (spelling is _SWIFT and module.endswith(".linear_fc1"))):
        yield f"{module}.weight", up
        return
    ranks = _tensor_parallelism(module, job)
    with parsing("config.json"):
        sizes = gated_delta_sizes(config.text, with_gates=True) if is_delta and config else {}
    try:
        if is_delta:
            parts = Split(0, _ratio(sizes), ranks).apply({Position(0): up}).values()
            yield from ((f"{module}.weight.{name}", part) for name, part in zip(sizes, parts, strict=True))
        else:
            yield f"{module}.weight", Regroup(ranks, 2).apply({Position(0): up})[Position(0)]
    except ShapeMismatch:
        raise DamagedError(f"The rows in the adapter of {module} contradict the run's arguments.") from None


def _tensor_parallelism(module: str, job: Job) -> int:
    settings = _megatrons_settings(job)
    ranks = settings.get("expert_tensor_parallel_size") if ".experts." in module else None
    ranks = ranks or settings.get("tensor_model_parallel_size")
    if type(ranks) is not int or ranks < 1:
        raise AmbiguousError(
            f"What the adapter of {module} means depends on the run's tensor parallelism, which is not stored here. "
            "Put the run's args.json or run_config.yaml back beside the checkpoint."
        )
    return ranks


def _megatrons_settings(job: Job) -> Mapping[str, Any]:
    return job.saved_files.json("args.json") | dict(stored_settings(job.saved_files))


def _ratio(sizes: dict[str, int]) -> tuple[int, ...]:
    return tuple(size // math.gcd(*sizes.values()) for size in sizes.values())
