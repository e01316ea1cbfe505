"""What a trainer's table of names is made from, and the parts that most such tables share."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from fsdpconv.errors import DamagedError
from fsdpconv.model.config import Config
from fsdpconv.names.ops import Expect, Op, Permute, Split, Trim
from fsdpconv.names.rules import Rule, rule
from fsdpconv.names.saved_files import SavedFiles
from fsdpconv.problems import Problem
from fsdpconv.tensors.lazy import LazyTensor, Tensors

# Trainers pad a vocabulary to a multiple of one of these, for faster kernels.
_USUAL_MULTIPLES = (64, 128, 256, 512)


@dataclass(frozen=True)
class SavedRun:
    """What a training run has left."""

    tensors: Tensors
    """Without any wrapper's prefix."""
    config: Config
    settings: Mapping[str, Any] = field(default_factory=dict)
    """The trainer's own, where it stored them."""
    is_named: bool = False
    """Whether the user has named the trainer."""
    remarks: list[str] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    """A table adds to these two what the user should know, and what is wrong, once it is applied."""

    def of_text_side(self) -> SavedRun:
        """With the config of a multimodal model's language model. Remarks and problems still go to this run."""
        fields = self.config.text | {"model_type": self.config.text.get("model_type") or self.config.model_type}
        return replace(self, config=replace(self.config, fields=fields))

    def rows(self, name: str) -> int:
        return self.tensors[name].shape[0] if name in self.tensors and self.tensors[name].shape else 0


class Trainer(NamedTuple):
    name: str
    """As its makers write it. In lower case it is the value of --trainer."""
    sign: re.Pattern[str] | None = None
    """A tensor's name that it has, and transformers does not. None for one that keeps the model's own names."""
    model_types: tuple[str, ...] = ()
    rules: Callable[[SavedRun], list[Rule]] = lambda run: []
    head: tuple[str, ...] = ()
    """The output head's names, if it stores none of them where the head is tied."""
    is_redundant: Callable[[str, LazyTensor, Config], bool] = lambda name, tensor, config: False
    """Tells the tensors that the published model gives the same outputs without."""
    saved: Callable[[SavedFiles], bool] = lambda files: False
    """Whether the files look like its work."""
    settings: Callable[[SavedFiles], Mapping[str, Any]] = lambda files: {}
    """Reads the settings that it stores with a checkpoint."""
    confirms: Callable[[LazyTensor, Config | None], bool] = lambda tensor, config: True
    """Given the tensor that has its sign, for a sign that other models have too."""
    shares_names: Callable[..., bool] = lambda other, tensors, config, has_saved: False
    """Whether tensors with another trainer's sign are in fact its own."""
    twins: tuple[tuple[str, str], ...] = ()
    """Pairs of endings that spell one tensor. A checkpoint may have both, to load into either kind of layer."""
    doubt: str = ""
    """The refusal if only its sign speaks for it, and that is not enough."""


class Attention(NamedTuple):
    heads: int
    groups: int
    """The number of key-value heads."""
    size: int
    """Of one head."""

    @classmethod
    def of(cls, config: Config) -> Attention:
        heads, width = config.number("num_attention_heads"), config.number("hidden_size")
        groups = config.number("num_key_value_heads") or heads
        if not heads or not width or not groups or min(heads, width, groups) < 0 or heads % groups:
            raise DamagedError(f"config.json from {config.origin} lacks a valid hidden_size or number of heads.")
        return cls(heads, groups, config.number("head_dim") or width // heads)

    def _expect(self, heads: int, leaf: str) -> Op:
        return Expect((heads * self.size, -1) if leaf == "weight" else (heads * self.size,))

    def apart(self, names: Iterable[str], *, paired: bool) -> list[Rule]:
        """For q, k and v in three modules.

        With `paired`, the trainer's RoPE rotates neighbouring rows together, where transformers' pairs the two halves
        of a head.
        """
        rules = []
        for name, letter, heads in zip(names, "qkv", (self.heads, self.groups, self.groups), strict=True):
            order = [Permute(heads)] if paired and letter != "v" else []
            for leaf in ("weight", "bias"):
                rules.append(
                    rule(f"{name}.{leaf}", f"self_attn.{letter}_proj.{leaf}", self._expect(heads, leaf), *order)
                )
        return rules

    def split(self, leaf: str, *, grouped: bool) -> tuple[Op, ...]:
        """With `grouped`, each key-value group holds its query heads, then its key head, then its value head.

        Otherwise all queries come first, then all keys, then all values.
        """
        shares = (self.heads // self.groups, 1, 1)
        return self._expect(self.heads + 2 * self.groups, leaf), Split(0, shares, self.groups if grouped else 1)

    def fused(self, name: str, *, grouped: bool, paired: bool = False) -> list[Rule]:
        """For q, k and v in one module."""
        order = [Permute(self.heads, slots=(0,)), Permute(self.groups, slots=(1,))] if paired else []
        return [
            rule(f"{name}.{leaf}", qkv(leaf), *self.split(leaf, grouped=grouped), *order) for leaf in ("weight", "bias")
        ]


def qkv(leaf: str) -> list[str]:
    return [f"self_attn.{letter}_proj.{leaf}" for letter in "qkv"]


def modules(names: Mapping[str, str]) -> list[Rule]:
    """For modules that are only renamed, with a bias or without."""
    return [rule(f"{old}.{leaf}", f"{new}.{leaf}") for old, new in names.items() for leaf in ("weight", "bias")]


def layers(stored: str, rules: Iterable[Rule], published: str = "model.layers") -> list[Rule]:
    return [each.within(f"{stored}.{{n}}", f"{published}.{{n}}") for each in rules]


def vocabulary(
    run: SavedRun, stored: tuple[str, str], published: tuple[str, str], trim: Iterable[Op] = ()
) -> list[Rule]:
    """For the embedding and the head, which are given as modules. A head of a few rows is a reward model's."""
    (embedding, head), trim = stored, tuple(trim)
    rules = [rule(f"{embedding}.weight", f"{published[0]}.weight", *trim)]
    if 0 < 2 * run.rows(f"{head}.weight") < run.rows(f"{embedding}.weight"):
        return rules + modules({head: "score"})
    return rules + [rule(f"{head}.{leaf}", f"{published[1]}.{leaf}", *trim) for leaf in ("weight", "bias")]


def without_padding(run: SavedRun, embedding: str, *, always: bool = False) -> list[Op]:
    """Cuts a table to the config's vocabulary. Unless `always`, only if it has just the rows that padding gives."""
    rows, size = run.rows(f"{embedding}.weight"), run.config.number("vocab_size")
    if not size or not 0 < size < rows:
        return []
    if not always and all(rows != -(-size // multiple) * multiple for multiple in _USUAL_MULTIPLES):
        return []
    run.remarks.append(
        f"Cut the vocabulary's padding, from {rows:,} rows to the config's {size:,}. If tokens were added for "
        "training, give their total with --set-config vocab_size=N."
    )
    return [Trim(size, rows)]


LLAMA_ENDS = ("model.embed_tokens", "lm_head")
