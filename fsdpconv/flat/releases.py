"""The order of parameters in the transformers release that trained a model, where the checkpoint records none."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from fsdpconv.codes import Code
from fsdpconv.errors import AmbiguousError
from fsdpconv.flat.layout import Entry
from fsdpconv.model import families
from fsdpconv.model.config import Config
from fsdpconv.notes import Notes

_LLAMA_OLD = ("gate_proj", "down_proj", "up_proj")
_LLAMA_NEW = ("gate_proj", "up_proj", "down_proj")
_GEMMA2_USUAL = ("post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm")
_GEMMA2_445 = ("pre_feedforward_layernorm", "post_feedforward_layernorm", "post_attention_layernorm")
_ROBERTA_OLD = ("word_embeddings", "position_embeddings", "token_type_embeddings", "LayerNorm")
_ROBERTAS = ("roberta", "roberta-prelayernorm", "data2vec-text", "xmod")
_REMEDY = (
    "Nothing is lost. Run `fsdpconv inspect SRC --model BASE --save-layout layout.json` with the transformers release "
    "of the training run, or reorder that file's lines by hand; then pass --layout layout.json."
)


class _Decision(NamedTuple):
    siblings: Sequence[str]
    """Modules that go in this order wherever they are siblings. Empty if the built model's order stands."""
    reason: str
    certain: bool


def by_release(entries: list[Entry], stored: Sequence[str], config: Config, library: str, notes: Notes) -> list[Entry]:
    """Reorder a layout that release `library` built. `stored` names the tensors beside the flat parameters."""
    decision = _decide(stored, config, library)
    order = ", ".join(decision.siblings) or f"as transformers {library} has it"
    message = f"Parameter order: {order}, going by {decision.reason}."
    # The run's own config has the stamp of the release that saved it. A base model's has that of its makers.
    if decision.certain or config.beside_checkpoint:
        notes.tell(message)
    else:
        notes.report(
            Code.FLAT_ORDER,
            f"{message} But that is the base model's config, and the run may have used another release.",
            _REMEDY,
        )
    return _with_siblings_as(entries, decision.siblings) if decision.siblings else entries


def _decide(stored: Sequence[str], config: Config, library: str) -> _Decision:
    model_type = config.model_type
    if model_type == "llama":
        return _llama(stored, config)
    if model_type == "gemma2":
        return _gemma2(config)
    if model_type == "phi" and not (config.stamp and config.stamp >= (4, 37, 0, 0)):
        raise _unchecked(config, "Phi's q, k and v are one matrix before transformers 4.37")
    if model_type in _ROBERTAS and any(name.endswith(".position_ids") for name in stored):
        return _Decision(_ROBERTA_OLD, "the saved position_ids buffer, which only transformers 4 has", certain=True)
    if model_type == "gpt_neox" or not families.is_reordered(model_type):
        return _Decision((), f"no known change to the order of {model_type or 'this model'}", certain=True)
    return _by_major_release(config, library)


def _the_stamp(config: Config) -> str:
    return f"config.json's stamp ({config.fields.get('transformers_version')})"


def _llama(stored: Sequence[str], config: Config) -> _Decision:
    if not any(name.endswith(".inv_freq") for name in stored):
        return _Decision(_LLAMA_NEW, "the absence of inv_freq buffers, which rules out transformers 4.30", certain=True)
    reason = f"the saved inv_freq buffers and {_the_stamp(config)}"
    if config.stamp and config.stamp < (4, 31, 0, -1):
        return _Decision(_LLAMA_OLD, reason, certain=False)
    if config.stamp == (4, 31, 0, 0):
        return _Decision(_LLAMA_NEW, reason, certain=False)
    raise _unchecked(config, "Llama's MLP is gate, down, up before transformers 4.31 and gate, up, down since")


def _gemma2(config: Config) -> _Decision:
    stamp = config.stamp
    if stamp and (4, 45, 0, 0) <= stamp < (4, 47, 0, -1):
        return _Decision(_GEMMA2_445, _the_stamp(config), certain=False)
    # A base model's config may be older than the training run, but hardly newer.
    if stamp and (stamp >= (4, 47, 0, 0) or (config.beside_checkpoint and stamp < (4, 45, 0, -1))):
        return _Decision(_GEMMA2_USUAL, _the_stamp(config), certain=False)
    raise _unchecked(config, "Gemma 2's post_attention_layernorm comes last of its norms in transformers 4.45 and 4.46")


def _by_major_release(config: Config, library: str) -> _Decision:
    stamp = config.stamp
    if stamp and (stamp[0] >= 5 or config.beside_checkpoint):
        trained_with_5, built_with_5 = stamp[0] >= 5, int(library.partition(".")[0]) >= 5
        if trained_with_5 == built_with_5:
            return _Decision((), _the_stamp(config), certain=False)
        if config.model_type in _ROBERTAS and not trained_with_5:
            return _Decision(_ROBERTA_OLD, _the_stamp(config), certain=False)
    raise _unchecked(config, f"transformers 4 and 5 lay out {config.model_type} differently")


def _with_siblings_as(entries: list[Entry], order: Sequence[str]) -> list[Entry]:
    """Wherever the named modules are siblings, put them in the given order."""
    pattern = re.compile(rf"(.*)\.({'|'.join(order)})\.\w+")
    slots: dict[str, list[tuple[int, int]]] = {}
    for index, entry in enumerate(entries):
        if match := pattern.fullmatch(entry.name):
            slots.setdefault(match[1], []).append((index, order.index(match[2])))
    result = list(entries)
    for siblings in slots.values():
        for (target, _), (source, _) in zip(siblings, sorted(siblings, key=lambda slot: slot[1]), strict=True):
            result[target] = entries[source]
    return result


def _unchecked(config: Config, reordering: str) -> AmbiguousError:
    return AmbiguousError(
        f"The order of the parameters is not certain: {reordering}, and neither the checkpoint nor the stamp in "
        f"config.json ({config.fields.get('transformers_version', 'none')}) shows which was trained. {_REMEDY}",
        Code.NO_LAYOUT,
    )
