"""Tells whether a set of tensors has some trainer's own names. transformers' names are known to `fit`."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from fsdpconv.errors import AmbiguousError, Error, UnsupportedError
from fsdpconv.model.config import Config, Library
from fsdpconv.names.naming import PUBLISHED, Naming, used_rules_first
from fsdpconv.names.settings import ties_head
from fsdpconv.names.trainer import Run, Trainer
from fsdpconv.names.trainers.litgpt import LITGPT
from fsdpconv.names.trainers.megatron import MEGATRON
from fsdpconv.names.trainers.meta import GPT_FAST, LINGUA, META
from fsdpconv.names.trainers.nanogpt import NANOGPT, is_upright
from fsdpconv.names.trainers.olmo_core import OLMO_CORE
from fsdpconv.names.trainers.torchtitan import TORCHTITAN
from fsdpconv.names.trainers.torchtune import TORCHTUNE
from fsdpconv.tensors.lazy import LazyTensor, Tensors
from fsdpconv.text import some

# The first whose sign is there is taken, so those that have Meta's names and some of their own stand before it.
_TRAINERS = (MEGATRON, OLMO_CORE, TORCHTUNE, LITGPT, NANOGPT, TORCHTITAN, GPT_FAST, LINGUA, META)
_BY_OPTION = {trainer.name.lower(): trainer for trainer in _TRAINERS}
NO_TRAINER = "transformers"
TRAINER_OPTIONS = (*sorted(_BY_OPTION), NO_TRAINER)
_ANY_SIGN = re.compile("|".join(f"(?:^|\\.)(?:{trainer.sign.pattern})$" for trainer in _TRAINERS))


@dataclass(frozen=True)
class Evidence:
    """What is known besides the tensors and the config."""

    chosen: str | None
    """The value of --trainer."""
    saved_by: str | None
    """The trainer that the files look like."""
    settings: Callable[[str], Mapping[str, Any]]
    """Reads what a trainer of that name would have stored."""
    is_native: Callable[[Collection[str]], bool]
    """Whether the model is published under such names."""


def recognise(tensors: Tensors, config: Config | None, evidence: Evidence) -> Naming:
    if evidence.chosen == NO_TRAINER:
        return PUBLISHED
    config = config if config and config.library is Library.TRANSFORMERS else None
    signs = [
        name for name in tensors if ".self_attn." not in name and ".experts." not in name and _ANY_SIGN.search(name)
    ]
    trainer, prefix = _identified(tensors, signs, config, evidence)
    if trainer is None:
        return PUBLISHED
    if config is None:
        caveat = (
            f"These are {trainer.name}'s names, under which transformers would load random weights. Pass --model, so "
            "that its config says which model they are of."
        )
        return Naming(trainer.name, caveat=caveat)
    if config.model_type not in trainer.model_types:
        is_native = not evidence.chosen and evidence.is_native(signs)
        return PUBLISHED if is_native else Naming(trainer.name, obstacle=_not_mapped(trainer, config))
    try:
        _refuse_doubt(trainer, evidence)
        return _naming(trainer, prefix, tensors, config, evidence)
    except Error as error:  # It stops only a job that wants the published names.
        return Naming(trainer.name, obstacle=error)


def _identified(
    tensors: Tensors, signs: list[str], config: Config | None, evidence: Evidence
) -> tuple[Trainer | None, str]:
    """The trainer, and the prefix that a wrapper has put before its names."""
    for trainer in _TRAINERS:
        pattern = re.compile(rf"((?:.*\.)?)(?:{trainer.sign.pattern})")
        match = min(filter(None, map(pattern.fullmatch, signs)), key=lambda match: len(match[1]), default=None)
        if match is None or (trainer is NANOGPT and not _is_nanogpt(tensors[match[0]], config, evidence)):
            continue
        found = _BY_OPTION[evidence.chosen] if evidence.chosen else _among_metas_kin(trainer, tensors, config, evidence)
        # Behind a prefix, such names may be a part of any model: a tower, or one with code of its own.
        is_mapped = config is not None and config.model_type in found.model_types
        if not match[1] or (is_mapped and all(name.startswith(match[1]) for name in tensors)):
            return found, match[1]
    return _BY_OPTION.get(evidence.chosen or ""), ""


def _is_nanogpt(weight: LazyTensor, config: Config | None, evidence: Evidence) -> bool:
    """Other models have these names and shapes too, so it takes GPT-2's config to tell."""
    return evidence.chosen == "nanogpt" or (config is not None and config.model_type == "gpt2" and is_upright(weight))


def _among_metas_kin(trainer: Trainer, tensors: Tensors, config: Config | None, evidence: Evidence) -> Trainer:
    """torchtitan's Llama may have exactly Meta's names, or gpt-fast's."""
    if trainer not in (META, GPT_FAST):
        return trainer
    if evidence.saved_by == TORCHTITAN.name or "lm_head.weight" in tensors:
        return TORCHTITAN
    if trainer is META and config and config.model_type in set(TORCHTITAN.model_types) - set(META.model_types):
        return TORCHTITAN
    return LINGUA if trainer is META and evidence.saved_by == LINGUA.name else trainer


def _refuse_doubt(trainer: Trainer, evidence: Evidence) -> None:
    if trainer is GPT_FAST and not evidence.chosen and evidence.saved_by != GPT_FAST.name:
        raise AmbiguousError(
            "attention.wqkv has all of q, then k, then v in gpt-fast, and goes group by group in torchtitan. Nothing "
            "here says which wrote it. Pass --trainer gpt-fast or --trainer torchtitan."
        )


def _not_mapped(trainer: Trainer, config: Config) -> Error:
    return UnsupportedError(
        f"These are {trainer.name}'s names, which are mapped to {some(trainer.model_types, 12)}, but not to "
        f"'{config.model_type}'. Check --model, or keep them with --names stored."
    )


def _naming(trainer: Trainer, prefix: str, tensors: Tensors, config: Config, evidence: Evidence) -> Naming:
    run = Run({name.removeprefix(prefix): t for name, t in tensors.items()}, config, evidence.settings(trainer.name))
    rules = trainer.rules(run)
    rules = [each._replace(before=tuple(prefix + name for name in each.before)) for each in rules]

    def is_redundant(name: str, tensor: LazyTensor) -> bool:
        return trainer.is_redundant is not None and trainer.is_redundant(name.removeprefix(prefix), tensor)

    return Naming(
        trainer.name,
        (used_rules_first(rules, tensors),),
        foreign=True,
        is_redundant=is_redundant,
        heads=tuple(prefix + name for name in trainer.head),
        is_tied=ties_head(run.settings),
        remarks=tuple(run.remarks),
        problems=tuple(run.problems),
    )
