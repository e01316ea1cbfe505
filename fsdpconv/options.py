"""The options of every job that reads a checkpoint. `Options` declares them, for Python and for the command line."""

import json
import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, TypedDict

from fsdpconv.errors import UsageError
from fsdpconv.locations import Location, PathLike
from fsdpconv.model.set_config import parse_setting
from fsdpconv.names.patterns import parse_rename
from fsdpconv.names.recognition import TRAINER_OPTIONS
from fsdpconv.problems import Policy, parse_allowed
from fsdpconv.tensors.dtypes import DType, parse_dtype

Sources = PathLike | Sequence[PathLike]
"""A checkpoint's folder, its parent, a file or a URL; or several, which are the pieces of one checkpoint."""

USUAL, OTHER = "Usual options", "Other options"
_MODEL, _TENSORS, _LORA, _QUANTIZED = "The model", "Choosing tensors", "LoRA", "Quantized models"


def _several(value: str | Sequence[str]) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else tuple(value)


def _settings(value: str | Sequence[str] | Mapping[str, object]) -> tuple[str, ...]:
    if isinstance(value, Mapping):
        return tuple(f"{key}={json.dumps(item)}" for key, item in value.items())
    return _several(value)


def _one_of(flag: str, *choices: str) -> Callable[[str], str]:
    def parse(value: str) -> str:
        if str(value).lower() not in choices:
            raise UsageError(f"{flag} must be one of {', '.join(choices)}, not {value!r}.")
        return value.lower()

    return parse


def _step(given: int | str) -> int | str:
    if given in ("latest", "all"):
        return given
    if not re.fullmatch(r"[0-9]{1,18}", str(given)):
        raise UsageError(f"--step must be latest, all or a step's number, not {given!r}.")
    return int(given)


def _option(group: str, metavar: str | None, help: str, parse: Callable[[Any], object], default: object = None) -> Any:
    """`parse` checks a value that was given, in Python or as a word, and gives the field's."""
    return field(default=default, metadata={"group": group, "metavar": metavar, "help": help, "parse": parse})


@dataclass(frozen=True)
class Options:
    """Checked, and with their defaults. A new field goes at the end, for the sake of `fingerprint`."""

    model: str | None = _option(USUAL, "DIR|HUB_ID", "The base model, for its config and tokenizer.", Location)
    layout: str | None = _option(_MODEL, "X", "For flat parameters: model.py:build, a state dict, or JSON.", Location)
    key: str | None = _option(
        _TENSORS, "PATH", "The part of the checkpoint to read, such as ema. Default: the weights.", str
    )
    include: tuple[str, ...] = _option(_TENSORS, "GLOB", "Keep only these tensors. Repeatable.", _several, ())
    exclude: tuple[str, ...] = _option(_TENSORS, "GLOB", "Leave these tensors out. Repeatable.", _several, ())
    rename: tuple[str, ...] = _option(
        _TENSORS, "OLD=NEW", "Rename tensors. OLD is a regular expression. Repeatable.", _several, ()
    )
    names: str = _option(
        _MODEL,
        "hub|stored",
        "Default: hub, the names of published checkpoints.",
        _one_of("--names", "hub", "stored"),
        "hub",
    )
    lora: str = _option(
        _LORA,
        "MODE",
        "What to do with it: auto (default), merge, adapter or keep.",
        _one_of("--lora", "auto", "merge", "adapter", "keep"),
        "auto",
    )
    lora_config: str | None = _option(_LORA, "FILE", "The training run's adapter_config.json.", Location)
    lora_alpha: float | None = _option(_LORA, "N", "The training run's lora_alpha.", lambda alpha: alpha)
    dtype: DType | None = _option(USUAL, "TYPE", "Cast to bf16, fp16 or fp32. Default: as stored.", parse_dtype)
    keep_fp32: tuple[str, ...] = _option(_TENSORS, "GLOB", "Do not cast or quantize these. Repeatable.", _several, ())
    fill_missing: bool = _option(_TENSORS, None, "Take absent tensors from --model.", bool, False)
    trust_remote_code: bool = _option(_MODEL, None, "Run the model code that a config's auto_map names.", bool, False)
    tokenizer: str | None = _option(
        _MODEL, "DIR|HUB_ID", "The trained tokenizer and chat template, ahead of the run's own.", Location
    )
    set_config: tuple[str, ...] = _option(
        _MODEL, "KEY=JSON", "Change config.json; null removes a field. Repeatable.", _settings, ()
    )
    strict: bool = _option(USUAL, None, "Refuse if there is any warning.", bool, False)
    trainer: str | None = _option(
        _MODEL,
        "NAME",
        "Whose names the checkpoint has, such as gpt-fast. Default: recognised.",
        _one_of("--trainer", *TRAINER_OPTIONS),
    )
    no_crc: bool = _option(OTHER, None, "Copy without checking the stored CRCs.", bool, False)
    step: int | str | None = _option(USUAL, "latest|N|all", "Which of a run's checkpoints to take.", _step)
    allow: tuple[str, ...] = _option(
        USUAL, "CODE", "Go on in spite of the problem with this code. Repeatable.", _several, ()
    )
    chat_template: str | None = _option(_MODEL, "FILE", "The trained chat template, ahead of all others.", Location)
    eos_token: tuple[str, ...] = _option(
        _MODEL, "TOKEN", "Generation stops here. Repeatable; the first is the tokenizer's own.", _several, ()
    )
    dequantize: bool = _option(
        _QUANTIZED, None, "Write quantized weights as plain ones, in --dtype or bf16.", bool, False
    )
    quantize: str | None = _option(
        _QUANTIZED, "fp8|mxfp4", "Write block FP8, or gpt-oss's MXFP4.", _one_of("--quantize", "fp8", "mxfp4")
    )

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

    def fingerprint(self) -> tuple[object, ...]:
        """What the options add to a result's fingerprint. Paths may be spelled differently on each machine.

        Behind a URL it names the folder of unfinished work, so it must stay as 0.2.0 made it for the same options. The
        fields from `allow` on are newer, and count only where they are given.
        """
        plain = replace(self, model=None, layout=None, lora_config=None, tokenizer=None, chat_template=None)
        values = vars(replace(plain, dtype=None, strict=False, step=None, allow=()))
        released = list(values).index("allow")
        newer = [
            (each.name, values[each.name]) for each in fields(self)[released:] if values[each.name] != each.default
        ]
        return (*list(values.values())[:released], *newer)

    def as_words(self) -> list[str]:
        """The command-line options that give these."""
        words = []
        for option in fields(self):
            flag, value = f"--{option.name.replace('_', '-')}", getattr(self, option.name)
            if value is True:
                words.append(flag)
            elif value != option.default:
                words += [
                    word for item in (value if isinstance(value, tuple) else [value]) for word in (flag, str(item))
                ]
        return words


class ReadOptions(TypedDict, total=False):
    """Keyword arguments of every function that reads a checkpoint. For type checkers: see `Options`."""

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
    chat_template: PathLike | None
    eos_token: str | Sequence[str] | None
    dequantize: bool
    quantize: Literal["fp8", "mxfp4"] | None


def parse_options(given: ReadOptions) -> Options:
    parsers = {option.name: option.metadata["parse"] for option in fields(Options)}
    if unknown := given.keys() - parsers.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    options = Options(**{name: parsers[name](value) for name, value in given.items() if value not in (None, "")})
    parse_allowed(options.allow)
    for setting in options.set_config:
        parse_setting(setting)
    for rule in options.rename:
        parse_rename(rule)
    if options.fill_missing and not options.model:
        raise UsageError("--fill-missing needs --model, from which the tensors are taken.")
    if options.quantize and options.names == "stored":
        raise UsageError("--quantize writes what engines serve, so it cannot go with --names stored.")
    if options.lora_alpha is not None and not 0 < options.lora_alpha < math.inf:
        raise UsageError("--lora-alpha must be a positive number.")
    return options


def source_list(sources: Sources) -> list[str]:
    paths: list[str] = [Location(path) for path in ([sources] if isinstance(sources, str | os.PathLike) else sources)]
    if not paths or not all(paths):
        raise UsageError("SRC is empty. Name the checkpoint's folder.")
    return paths
