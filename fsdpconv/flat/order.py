"""Settles the order of parameters. Equal-sized ones swap without a trace, so the right total proves nothing."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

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


@dataclass
class Evidence:
    modules: list[str]
    """Every module's path in registration order, from the state dict's `_metadata`."""
    fragments: list[str]
    """Every tensor's name in order, where use_orig_params=True left them beside the flat parameters."""
    stored_names: list[str]

    def covers(self, entries: Sequence[Entry]) -> bool:
        """Whether the checkpoint knows every parameter by the name that the layout gives it."""
        parameters = [entry for entry in entries if not entry.buffer and not entry.tied_to]
        if self.fragments:
            return {entry.name for entry in parameters} <= set(self.fragments)
        modules = set(self.modules)
        # A module that held parameters of its own in the layout but had children in training is another module.
        parents = {module.rpartition(".")[0] for module in self.modules if module.rpartition(".")[2].isdigit()}
        fused = (entry for entry in parameters if len(entry.shape) == 3 and entry.module.endswith("experts"))
        return all(entry.module in modules for entry in parameters) and not any(e.module in parents for e in fused)


def by_evidence(entries: list[Entry], evidence: Evidence, notes: Notes) -> list[Entry] | None:
    """The entries in the order that the checkpoint itself records, if it records one."""
    if not (evidence.fragments or evidence.modules) or not evidence.covers(entries):
        return None
    if evidence.fragments:
        source, places = "the use_orig_params names", {name: n for n, name in enumerate(evidence.fragments)}
        ordered = sorted(entries, key=lambda entry: places.get(entry.name, len(places)))
    else:
        source, places = "the state dict's _metadata", {name: n for n, name in enumerate(evidence.modules)}
        ordered = sorted(entries, key=lambda entry: places.get(entry.module, len(places)))
    moved = [old.name for old, new in zip(_parameters(entries), _parameters(ordered), strict=True) if old != new]
    difference = f", which differs from the layout's at {moved[0]}" if moved else ""
    notes.tell(f"Parameter order: from {source} in the checkpoint{difference}.")
    return ordered


def _parameters(entries: list[Entry]) -> list[Entry]:
    return [entry for entry in entries if not entry.buffer]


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


def by_release(entries: list[Entry], evidence: Evidence, config: Config, library: str, notes: Notes) -> list[Entry]:
    """The order of the transformers release that trained the model, for a layout that release `library` built."""
    stamp, kind = config.stamp, config.model_type
    stamped = f"config.json's stamp ({config.fields.get('transformers_version')})"

    def decided(order: Sequence[str], reason: str, *, certain: bool) -> list[Entry]:
        message = f"Parameter order: {', '.join(order) or 'as transformers ' + library + ' has it'}, going by {reason}."
        if certain:
            notes.tell(message)
        else:
            notes.warn(f"{message} If the model was trained with another release, choose the order with --layout.")
        return _with_siblings_as(entries, order) if order else entries

    def stored(suffix: str) -> bool:
        return any(name.endswith(suffix) for name in evidence.stored_names)

    if kind == "llama":
        if not stored(".inv_freq"):
            return decided(
                _LLAMA_NEW, "the absence of inv_freq buffers, which rules out transformers 4.30", certain=True
            )
        if stamp and stamp < (4, 31, 0, -1):
            return decided(_LLAMA_OLD, f"the saved inv_freq buffers and {stamped}", certain=False)
        if stamp == (4, 31, 0, 0):
            return decided(_LLAMA_NEW, f"the saved inv_freq buffers and {stamped}", certain=False)
        raise _unsettled(config, "Llama's MLP is gate, down, up before transformers 4.31 and gate, up, down since")
    # A base model's config may be older than the training run, but hardly newer.
    trained_then = stamp is not None and config.beside_checkpoint
    if kind == "gemma2":
        if stamp and (4, 45, 0, 0) <= stamp < (4, 47, 0, -1):
            return decided(_GEMMA2_445, stamped, certain=False)
        if stamp and (stamp >= (4, 47, 0, 0) or (trained_then and stamp < (4, 45, 0, -1))):
            return decided(_GEMMA2_USUAL, stamped, certain=False)
        raise _unsettled(
            config, "Gemma 2's post_attention_layernorm comes last of its norms in transformers 4.45 and 4.46"
        )
    if kind == "phi" and not (stamp and stamp >= (4, 37, 0, 0)):
        raise _unsettled(config, "Phi's q, k and v are one matrix before transformers 4.37")
    if kind in _ROBERTAS and stored(".position_ids"):
        return decided(_ROBERTA_OLD, "the saved position_ids buffer, which only transformers 4 has", certain=True)
    if kind == "gpt_neox" or not families.is_reordered(kind):
        return decided((), f"no known change to the order of {kind or 'this model'}", certain=True)
    if stamp and (stamp[0] >= 5 or trained_then):
        if (stamp[0] >= 5) == (int(library.partition(".")[0]) >= 5):
            return decided((), stamped, certain=False)
        if kind in _ROBERTAS and stamp[0] < 5:
            return decided(_ROBERTA_OLD, stamped, certain=False)
    raise _unsettled(config, f"transformers 4 and 5 lay out {kind} differently")


def _unsettled(config: Config, reordering: str) -> AmbiguousError:
    return AmbiguousError(
        f"The order of the parameters is not settled: {reordering}, and neither the checkpoint nor the stamp in "
        f"config.json ({config.fields.get('transformers_version', 'none')}) shows which was trained. Nothing is lost. "
        "Run `fsdpconv inspect SRC --model BASE --save-layout layout.json` with the transformers release of the "
        "training run, or reorder that file's lines by hand; then pass --layout layout.json."
    )
