"""Which of a model's weights its readers take in FP8, and how the others are listed for them."""

import inspect
import re
from collections import Counter, defaultdict
from contextlib import suppress
from functools import cache

from fsdpconv.errors import UnsupportedError
from fsdpconv.job import Job
from fsdpconv.matching.match import Match
from fsdpconv.matching.sources import BaseHeaders
from fsdpconv.model import roles
from fsdpconv.model.config import Config
from fsdpconv.model.meta import build_model
from fsdpconv.pipeline.results import Resolved
from fsdpconv.regexes import regex
from fsdpconv.tensors.lazy import Tensors
from fsdpconv.text import natural, some
from fsdpconv.weights import Weights

# What Llama's kin call their nn.Linear layers. Of any other name, transformers is asked, which takes seconds.
_USUAL = regex(r"\.(([qkvo]|qkv|q_[ab]|kv_b|gate|up|gate_up|down)_proj|kv_a_proj_with_mqa|w[123])\.weight$")
# Routers, and the gates of linear attention: they are small, and a slight change in them changes much.
_GATE = regex(r"\.(gate|router|shared_experts?_gate|\w+_hyper_connection|in_proj_(a|b|ba))\.(\w+\.)?weight$")
_IN_A_LAYER = regex(r"\.[0-9]+\.")
_EXPERTS = regex(r"(.*\.experts)\.")
# Engines make one matrix of each of these.
_JOINED = [
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("query", "key", "value"),
]
_JOINED_AS = {leaf: group[0] for group in _JOINED for leaf in group}


def served_in_fp8(weights: Weights, config: Config, resolved: Resolved, job: Job) -> list[str]:
    """The linear layers and experts inside the language model's layers."""
    match, tensors = resolved.match, weights.tensors
    spared: set[str] = set()
    if match:  # transformers does not swap what its class holds in fp32, and would take those codes for weights.
        architecture = match.architecture
        wide = [name for name, each in architecture.parameters.items() if each.fp32_instead_of]
        tied = {*architecture.ties, *architecture.ties.values()} & architecture.parameters.keys()
        spared = {name for names in resolved.names_for({*wide, *tied}, tensors).values() for name in names}
        # Nor can it cut the scales of a matrix that it cuts as it loads.
        uses = Counter(name for names in resolved.names_for(_matrices_of(match), tensors).values() for name in names)
        spared |= {name for name, count in uses.items() if count > 1}
        _refuse_names_of_scales(match, config)
    matrices = [
        name
        for name, tensor in tensors.items()
        if len(tensor.shape) == 2 and name.endswith(".weight") and _IN_A_LAYER.search(name)
        if name not in spared and roles.is_language_part(name.replace("mtp", "")) and not _GATE.search(name)
        if "embed" not in name and not roles.is_head(name) and not name.endswith(("eh_proj.weight", "head.weight"))
    ]
    linear: set[str] = set()
    if match and not isinstance(match.source, BaseHeaders) and not all(map(_USUAL.search, matrices)):
        found = _plain_linear_weights(match.architecture.name, config, job) & match.architecture.parameters.keys()
        linear = {name for names in resolved.names_for(found, tensors).values() for name in names}
    if stacks := [name for name, tensor in tensors.items() if len(tensor.shape) == 3 and "expert" in name]:
        advice = " --quantize mxfp4 packs them." if config.model_type == "gpt_oss" else ""
        job.notes.tell(
            f"Spared {some(stacks, 2)}: transformers would not apply the scales of experts that are published as one "
            f"stack.{advice}"
        )
    return [name for name in matrices if name in linear or _USUAL.search(name)]


def _refuse_names_of_scales(match: Match, config: Config) -> None:
    """In an FP8 folder, transformers takes `.scale` for a block's, before it looks whether a class renames that."""
    for published in set(match.published_names(parameters := match.architecture.parameters)) - parameters.keys():
        if ".scale" in published and not config.model_type.startswith("inkling2"):
            raise UnsupportedError(f"In FP8, transformers would take {published} for a block's scale, and lose it.")


def _matrices_of(match: Match) -> list[str]:
    """By their names in memory."""
    parameters = match.architecture.parameters
    return [name for name, each in parameters.items() if len(each.shape) == 2 and name.endswith(".weight")]


def _plain_linear_weights(class_name: str, config: Config, job: Job) -> set[str]:
    """By their names in memory. transformers swaps no subclass, and GPT-2's Conv1D is none at all."""
    import torch

    model = build_model(class_name, config, job.home_of(config), trust_remote_code=job.options.trust_remote_code)
    return {
        f"{path}.{leaf}.weight"
        for path, parent in model.named_modules()
        for leaf, child in parent.named_children()
        if type(child) is torch.nn.Linear and leaf not in _weights_used_directly(parent.__class__)
    }


@cache
def _weights_used_directly(kind: type) -> set[str]:
    """Mamba hands some to its own kernels, which would get the codes."""
    with suppress(OSError, TypeError):
        return set(re.findall(r"self\.(\w+)\.weight\b(?!\.(?:dtype|device|data))", inspect.getsource(kind)))
    return set()


def spared_modules(tensors: Tensors, quantized: set[str], resolved: Resolved, kept_by_user: set[str]) -> list[str]:
    """Each by its full name. Raises if engines would join one with a quantized one."""
    matrices = [name for name, t in tensors.items() if len(t.shape) > 1 and not name.endswith("bias")]
    groups = defaultdict(list)
    for name in matrices:
        groups[_joined_as(name)].append(name)
    for names in groups.values():
        plain, packed = ([name for name in names if (name in quantized) is side] for side in (False, True))
        if packed and kept_by_user.intersection(plain):
            raise UnsupportedError(
                f"--keep-fp32 spares {some(plain, 2)}, but not {some(packed, 2)}. Engines join those into one matrix, "
                "so spare all of them or none."
            )
    spared = {name.removesuffix(".weight") for name in matrices if name not in quantized and name.endswith(".weight")}
    # transformers swaps a layer's experts as one module.
    spared |= {key for key, names in groups.items() if key.endswith(".experts") and quantized.isdisjoint(names)}
    if match := resolved.match:  # A tied head has no tensor, and is a linear layer all the same.
        architecture = match.architecture
        aliases = architecture.parameters.keys() & {*architecture.ties, architecture.head or ""}
        heads = {*aliases, *match.published_names(aliases)} - quantized
        spared |= {name.removesuffix(".weight") for name in heads if name.endswith(".weight")}
        # It looks for a module under its name in memory, which it cannot always work out from the published one.
        in_memory = resolved.names_for(_matrices_of(match), tensors)
        spared |= {name.removesuffix(".weight") for name, own in in_memory.items() if quantized.isdisjoint(own)}
        stacks = match.published(name for name in architecture.parameters if _joined_as(name).endswith(".experts"))
        packed_stacks = {_joined_as(name) for name, own in stacks.items() if quantized.intersection(own)}
        spared |= set(map(_joined_as, stacks)) - packed_stacks
    elif not any(map(roles.is_head, tensors)):
        spared.add("lm_head")
    # transformers also takes an entry for the end of a name.
    short = tuple(name for name in spared if not _IN_A_LAYER.search(name))
    if caught := sorted(name for name in quantized if name.removesuffix(".weight").endswith(short)):
        raise UnsupportedError(
            f"{caught[0]} ends in the name of a layer that is spared, so transformers would misread it."
        )
    return sorted(spared, key=natural)


def _joined_as(name: str) -> str:
    if experts := _EXPERTS.match(name):
        return experts[1]
    module, _, leaf = name.removesuffix(".weight").rpartition(".")
    return f"{module}.{_JOINED_AS.get(leaf, leaf)}"
