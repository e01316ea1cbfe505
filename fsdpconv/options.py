"""The options of every job that reads."""

import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from typing import Any, Literal, TypedDict

from fsdpconv.errors import UsageError
from fsdpconv.locations import Location, PathLike
from fsdpconv.model.config import parse_setting
from fsdpconv.names.patterns import parse_rename
from fsdpconv.names.recognition import TRAINER_OPTIONS
from fsdpconv.pipeline.casting import parse_dtype
from fsdpconv.problems import Policy, parse_allowed
from fsdpconv.tensors.dtypes import DType

Sources = PathLike | Sequence[PathLike]
"""A checkpoint's folder, its parent, a file or a URL; or several, which are the pieces of one checkpoint."""

# The first of each is the default.
_CHOICES = {"names": ("hub", "stored"), "lora": ("auto", "merge", "adapter", "keep")}


class ReadOptions(TypedDict, total=False):
    """Keyword arguments of every function that reads a checkpoint. Each is the command-line option of that name."""

    model: PathLike | None
    layout: PathLike | None
    key: str | None
    include: str | Sequence[str] | None
    exclude: str | Sequence[str] | None
    rename: str | Sequence[str] | None
    names: Literal["hub", "stored"]
    lora: Literal["auto", "merge", "adapter", "keep"]
    lora_config: PathLike | None
    lora_alpha: float | None
    dtype: object
    keep_fp32: str | Sequence[str] | None
    fill_missing: bool
    trust_remote_code: bool
    tokenizer: PathLike | None
    set_config: str | Sequence[str] | Mapping[str, object] | None
    strict: bool
    allow: str | Sequence[str] | None
    trainer: str | None
    no_crc: bool
    step: int | str | None


@dataclass(frozen=True)
class Options:
    """ReadOptions, checked and with their defaults."""

    model: str | None
    layout: str | None
    key: str | None
    include: tuple[str, ...]
    exclude: tuple[str, ...]
    rename: tuple[str, ...]
    names: str
    lora: str
    lora_config: str | None
    lora_alpha: float | None
    dtype: DType | None
    keep_fp32: tuple[str, ...]
    fill_missing: bool
    trust_remote_code: bool
    tokenizer: str | None
    set_config: tuple[str, ...]
    strict: bool
    trainer: str | None
    no_crc: bool
    step: int | str | None
    """A number, `latest` or `all`."""
    allow: tuple[str, ...]

    @property
    def policy(self) -> Policy:
        return Policy(self.strict, parse_allowed(self.allow))

    @property
    def selects(self) -> bool:
        """Whether the user leaves tensors out on purpose."""
        return bool(self.include or self.exclude)

    @property
    def fields_set(self) -> set[str]:
        """The top fields of the config that --set-config gives."""
        return {path[0] for path, _ in map(parse_setting, self.set_config) if len(path) == 1}

    def without_lora(self) -> "Options":
        return replace(self, lora="auto", lora_alpha=None, lora_config=None)

    def identity(self) -> tuple[object, ...]:
        """What these options add to a result's identity. Paths may be spelled differently on each machine."""
        without_paths = replace(self, model=None, layout=None, lora_config=None, tokenizer=None)
        # --strict and --allow change no byte. Behind a URL, this also names the folder of what 0.2.0 left unfinished.
        return astuple(replace(without_paths, dtype=None, strict=False, step=None))[:-1]

    def as_words(self) -> list[str]:
        """The command-line options that give these."""
        words = []
        for name, value in vars(self).items():
            flag = f"--{name.replace('_', '-')}"
            if value is True:
                words.append(flag)
            elif isinstance(value, tuple):
                words += [word for item in value for word in (flag, item)]
            elif (value or (name == "step" and value == 0)) and value != _CHOICES.get(name, (None,))[0]:
                words += [flag, str(value)]
        return words


def _several(value: str | Sequence[str] | None) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else tuple(value or ())


def _settings(value: str | Sequence[str] | Mapping[str, object] | None) -> tuple[str, ...]:
    if isinstance(value, Mapping):
        return tuple(f"{key}={json.dumps(item)}" for key, item in value.items())
    return _several(value)


def _path(value: PathLike | None) -> str | None:
    return None if value is None else Location(value)


def _choice(given: ReadOptions, name: str) -> str:
    choices = _CHOICES[name]
    value: Any = given.get(name) or choices[0]
    if value not in choices:
        raise UsageError(f"--{name} must be one of {', '.join(choices)}, not {value!r}.")
    return str(value)


def _trainer(name: str | None) -> str | None:
    if name is not None and name.lower() not in TRAINER_OPTIONS:
        raise UsageError(f"--trainer must be one of {', '.join(TRAINER_OPTIONS)}, not {name!r}.")
    return name and name.lower()


def _step(given: int | str | None) -> int | str | None:
    if given is None or given in ("latest", "all"):
        return given
    if not re.fullmatch(r"[0-9]{1,18}", str(given)):
        raise UsageError(f"--step must be latest, all or a step's number, not {given!r}.")
    return int(given)


def parse_options(given: ReadOptions) -> Options:
    if unknown := given.keys() - ReadOptions.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {sorted(unknown)[0]!r}")
    options = Options(
        model=_path(given.get("model")),
        layout=_path(given.get("layout")),
        key=given.get("key"),
        include=_several(given.get("include")),
        exclude=_several(given.get("exclude")),
        rename=_several(given.get("rename")),
        names=_choice(given, "names"),
        lora=_choice(given, "lora"),
        lora_config=_path(given.get("lora_config")),
        lora_alpha=given.get("lora_alpha"),
        dtype=None if given.get("dtype") is None else parse_dtype(given["dtype"]),
        keep_fp32=_several(given.get("keep_fp32")),
        fill_missing=given.get("fill_missing", False),
        trust_remote_code=given.get("trust_remote_code", False),
        tokenizer=_path(given.get("tokenizer")),
        set_config=_settings(given.get("set_config")),
        strict=given.get("strict", False),
        trainer=_trainer(given.get("trainer")),
        no_crc=given.get("no_crc", False),
        step=_step(given.get("step")),
        allow=_several(given.get("allow")),
    )
    parse_allowed(options.allow)
    for setting in options.set_config:
        parse_setting(setting)
    for rule in options.rename:
        parse_rename(rule)
    if options.fill_missing and not options.model:
        raise UsageError("--fill-missing needs --model, from which the tensors are taken.")
    if options.lora_alpha is not None and not 0 < options.lora_alpha < math.inf:
        raise UsageError("--lora-alpha must be a positive number.")
    return options


def source_list(sources: Sources) -> list[str]:
    paths: list[str] = [Location(path) for path in ([sources] if isinstance(sources, str | os.PathLike) else sources)]
    if not paths or not all(paths):
        raise UsageError("SRC is empty. Name the checkpoint's folder.")
    return paths
