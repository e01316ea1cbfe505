"""A language model of transformers over lazy tensors, and what one pass through it shows."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, NamedTuple

import torch

from fsdpconv.checks.running.streamed import Streamed, loaded
from fsdpconv.errors import UnsupportedError
from fsdpconv.matching.keys import KnownKeys, map_published_keys
from fsdpconv.matching.observation import observe
from fsdpconv.model.config import Config
from fsdpconv.model.folders import Folder
from fsdpconv.model.meta import build_model
from fsdpconv.tensors.lazy import Tensors

_KEPT_ELEMENTS = 1 << 16
_WATCHED_TOKENS = 32
_ROWS_OF_LOGITS = 32


class Pass(NamedTuple):
    loss: float
    chance: float
    states: dict[str, Any]
    """What some tokens have become after each layer, in the order in which those ran."""


def streamed_model(tensors: Tensors, config: Config, home: Folder | None, *, trust_remote_code: bool) -> Any:
    """`tensors` have the names that from_pretrained would find in a folder."""
    model = build_model(config.class_name, config, home, trust_remote_code=trust_remote_code, to_run=True).eval()
    if not model.can_generate() or getattr(model.config, "is_encoder_decoder", False):
        raise UnsupportedError(f"{config.class_name} is no causal language model")
    architecture = observe(model, "transformers")
    vocabulary = KnownKeys(architecture)
    in_memory = {number: forms.memory for number, forms in enumerate(vocabulary.forms)}
    found = map_published_keys(tensors, vocabulary).naming(in_memory, modernise=True).to_published(tensors).tensors
    for alias, kept in architecture.ties.items():
        if present := found.get(kept) or found.get(alias):
            found = {kept: present, alias: present} | found
    for name, parameter in architecture.parameters.items():
        source, shape = found.get(name), parameter.shape
        source = source if source and source.shape == shape else None
        if source or not parameter.is_buffer:
            path, _, leaf = name.rpartition(".")
            module = model.get_submodule(path)
            is_small = source and (source.numel <= _KEPT_ELEMENTS or not source.dtype.castable)
            holder = module._buffers if leaf in module._buffers else module._parameters
            holder[leaf] = loaded(source) if source and is_small else Streamed(name, shape, source)
    return model


def logits_of(model: Any, ids: list[int]) -> Any:
    with torch.no_grad():
        return model(input_ids=torch.tensor([ids]), use_cache=False).logits[0]


def run_once(model: Any, ids: list[int]) -> Pass:
    states: dict[str, Any] = {}

    def watch(name: str, module: Any, inputs: Any, output: Any) -> None:
        state = output[0] if isinstance(output, tuple) else output
        if isinstance(state, torch.Tensor) and state.shape[:2] == (1, len(ids)):
            states[name] = state[0, 1 :: max(1, len(ids) // _WATCHED_TOKENS)].flatten(1).clone()

    hooks = [layer.register_forward_hook(partial(watch, name)) for name, layer in _layers(model)]
    logits, targets = logits_of(model, ids)[:-1], torch.tensor(ids[1:])
    for hook in hooks:
        hook.remove()
    batches = zip(logits.split(_ROWS_OF_LOGITS), targets.split(_ROWS_OF_LOGITS), strict=True)
    total = sum(float(torch.nn.functional.cross_entropy(*batch, reduction="sum")) for batch in batches)
    return Pass(total / len(targets), math.log(logits.shape[-1]), states)


def _layers(module: Any, prefix: str = "") -> list[tuple[str, Any]]:
    """The members of the outermost lists."""
    children = [(f"{prefix}{name}", child) for name, child in module.named_children()]
    if isinstance(module, torch.nn.ModuleList):
        return children
    return [layer for name, child in children for layer in _layers(child, f"{name}.")]


def distances(one: Pass, other: Pass) -> dict[str, float]:
    """For each layer, how far the usual token's state is from the other model's, as a fraction of that one's length."""
    shared = [
        name for name, state in one.states.items() if name in other.states and other.states[name].shape == state.shape
    ]
    ratios = {
        name: (one.states[name] - other.states[name]).norm(dim=1) / other.states[name].norm(dim=1) for name in shared
    }
    return {name: float(ratio.median()) for name, ratio in ratios.items()}


def continuation(model: Any, ids: list[int], count: int, stops: list[int]) -> list[int]:
    prompt = torch.tensor([ids])
    ends = {"eos_token_id": stops, "pad_token_id": stops[0]} if stops else {}
    with torch.no_grad():
        tokens = model.generate(
            input_ids=prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=count, do_sample=False, **ends
        )
    return list(tokens[0, len(ids) :].tolist())
