"""Tells which trainer saved a checkpoint, and whether the tensors have a trainer's own names."""

import re
from collections.abc import Callable

from fsdpconv.errors import AmbiguousError, Error, UnsupportedError
from fsdpconv.model.config import Config, Library
from fsdpconv.names.naming import PUBLISHED, Naming, used_rules_first
from fsdpconv.names.saved_files import SavedFiles
from fsdpconv.names.settings import ties_head
from fsdpconv.names.trainer import SavedRun, Trainer
from fsdpconv.names.trainers.registry import TRAINERS
from fsdpconv.regexes import regex
from fsdpconv.tensors.lazy import Tensors, same_bytes
from fsdpconv.text import some

_SIGNS = {trainer: trainer.sign.pattern for trainer in TRAINERS if trainer.sign}
_ANY_SIGN = regex("|".join(f"(?:^|\\.)(?:{sign})$" for sign in _SIGNS.values()))
_BY_OPTION = {trainer.name.lower(): trainer for trainer in _SIGNS}
_NO_TRAINER = "transformers"
TRAINER_OPTIONS = (*sorted(_BY_OPTION), _NO_TRAINER)


def saved_by(files: SavedFiles) -> Trainer | None:
    return next((trainer for trainer in TRAINERS if trainer.saved(files)), None)


def recognise(
    tensors: Tensors,
    config: Config | None,
    files: SavedFiles,
    option: str | None,
    is_native: Callable[[list[str]], bool],
) -> Naming:
    """`option` is the value of --trainer. `is_native` tells whether the model is published under the given names."""
    if option == _NO_TRAINER:
        return PUBLISHED
    config = config if config and config.library is Library.TRANSFORMERS else None
    chosen = _BY_OPTION.get(option or "")
    signs = [
        name for name in tensors if ".self_attn." not in name and ".experts." not in name and _ANY_SIGN.search(name)
    ]
    trainer, prefix = _identified(tensors, signs, config, files, chosen)
    if trainer is None:
        return PUBLISHED
    if config is None:
        caveat = (
            f"These are {trainer.name}'s names, under which transformers would load random weights. Pass --model, so "
            "that its config says which model they are of."
        )
        return Naming(trainer.name, caveat=caveat)
    if config.model_type not in trainer.model_types and not chosen and is_native(signs):
        return PUBLISHED

    try:
        if config.model_type not in trainer.model_types:
            raise UnsupportedError(
                f"These are {trainer.name}'s names, which are mapped to {some(trainer.model_types, 40)}, but not to "
                f"'{config.model_type}'. Check --model, or keep them with --names stored."
            )
        if trainer.doubt and not chosen and saved_by(files) is not trainer:
            raise AmbiguousError(trainer.doubt)
        inside = {name.removeprefix(prefix): each for name, each in tensors.items()}
        run = SavedRun(inside, config, trainer.settings(files), is_named=chosen is not None)
        rules = [each._replace(before=tuple(prefix + name for name in each.before)) for each in trainer.rules(run)]
    except Error as error:  # It stops only a job that wants the published names.
        return Naming(trainer.name, obstacle=error)
    return Naming(
        trainer.name,
        (used_rules_first(rules, tensors),),
        is_a_trainers=True,
        is_redundant=lambda name, tensor: (
            trainer.is_redundant(name.removeprefix(prefix), tensor, config) or _is_twin(name, tensors, trainer)
        ),
        heads=tuple(prefix + name for name in trainer.head),
        is_tied=ties_head(run.settings),
        remarks=tuple(run.remarks),
        problems=tuple(run.problems),
    )


def _is_twin(name: str, tensors: Tensors, trainer: Trainer) -> bool:
    others = (name.removesuffix(twin) + usual for usual, twin in trainer.twins if name.endswith(twin))
    return any(other in tensors and same_bytes(tensors[other], tensors[name]) for other in others)


def _identified(
    tensors: Tensors, signs: list[str], config: Config | None, files: SavedFiles, chosen: Trainer | None
) -> tuple[Trainer | None, str]:
    """The trainer, and the prefix that a wrapper has put before its names.

    The first trainer whose sign is among the names is taken, unless the files show that another one uses those names
    too: torchtitan and lingua can both have exactly Meta's.
    """
    for trainer, sign in _SIGNS.items():
        pattern = re.compile(rf"((?:.*?\.)??)(?:{sign})")
        match = min(filter(None, map(pattern.fullmatch, signs)), key=lambda match: len(match[1]), default=None)
        if match is None or not (trainer is chosen or trainer.confirms(tensors[match[0]], config)):
            continue
        saver = saved_by(files)
        sharing = (each for each in _SIGNS if each.shares_names(trainer, tensors, config, has_saved=each is saver))
        found, prefix = chosen or next(sharing, trainer), match[1]
        # Behind a prefix, such names may be a part of any model: a tower, or one with code of its own.
        is_mapped = config is not None and config.model_type in found.model_types
        if not prefix or (is_mapped and all(name.startswith(prefix) for name in tensors)):
            return found, prefix
    return chosen, ""
