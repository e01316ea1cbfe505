"""Chooses the one checkpoint that the user means, among the candidates that the search found."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from fsdpconv.errors import AmbiguousError, Error
from fsdpconv.notes import Notes
from fsdpconv.readers.checkpoint import dotted
from fsdpconv.readers.dcp.format import is_own_result
from fsdpconv.readers.finding.hints import (
    is_named_as_by_product,
    is_named_as_consolidated,
    is_named_as_optimizer,
    is_named_as_state,
    step_names,
)
from fsdpconv.readers.finding.search import search
from fsdpconv.readers.finding.step_names import step_number
from fsdpconv.readers.format import Candidate
from fsdpconv.readers.subtrees import OPTIMIZER, weight_groups
from fsdpconv.storage.base import Place
from fsdpconv.text import natural, some

# Opening every step of a long run just to list them would be slow.
_MOST_OPENED = 7
_SHORTEST_FILE = 32


def locate(
    sources: Sequence[Place],
    notes: Notes,
    key: str | None = None,
    output: Place | None = None,
    *,
    is_step: bool = False,
) -> Candidate:
    """The one checkpoint in `sources`. `key` may ask for an optimizer. An earlier result in `output` does not count."""
    found = search(sources)
    if output is not None:
        found = _without_earlier_result(found, output)
    choices = _optimizers_asked_for(found, key) or _likely_weights(found)
    if len(choices) > 1:
        choices = _without_copies(_as_ranks_of_one_job(_pointed_at(choices, notes)), notes)
    # With --step, SRC is the run's folder, and so cannot name one of a step's models.
    if is_step and sorted(choice.subpath[:1] for choice in choices) == [("actor",), ("critic",)]:
        notes.tell("Took the step's actor. For its critic, pass that folder as SRC.")
        choices = [choice for choice in choices if choice.subpath[0] == "actor"]
    if len(choices) > 1:
        places = sorted((str(candidate.place) for candidate in choices), key=natural)
        listing = "".join(f"\n  {place}" for place in places)
        are_steps = (
            len({step_number(name) for choice in choices for name in (*choice.subpath, choice.pattern)} - {None}) > 1
        )
        option = (
            ", or choose with --step latest or --step N (to-safetensors also takes --step all)" if are_steps else ""
        )
        raise AmbiguousError(f"Found {len(choices)} checkpoints. Pass the one that you want as SRC{option}:{listing}")
    return choices[0]


def _without_earlier_result(found: list[Candidate], output: Place) -> list[Candidate]:
    def is_result(candidate: Candidate) -> bool:
        folder = candidate.folders[0]
        if is_own_result(candidate):
            return output.identity() in (folder.identity(), folder.parent.identity())
        return candidate.format.is_output and folder.identity() == output.identity()

    others = [candidate for candidate in found if not is_result(candidate)]
    # With no other weights, the user has given one folder as both SRC and OUT, and is told so later.
    return found if all(map(is_named_as_state, others)) else others


def _optimizers_asked_for(found: list[Candidate], key: str | None) -> list[Candidate]:
    if key is None or not OPTIMIZER.search(key.partition(".")[0]):
        return []
    return [candidate for candidate in found if is_named_as_optimizer(candidate)]


def _likely_weights(found: list[Candidate]) -> list[Candidate]:
    choices = [candidate for candidate in found if not is_named_as_state(candidate)] or found
    # A trainer's sharded folder lies one level below the files that it writes besides.
    homes = {r.subpath[:-1] if r.whole_folder else r.subpath for r in choices if not is_named_as_by_product(r)}
    choices = [choice for choice in choices if not (is_named_as_by_product(choice) and choice.subpath in homes)]
    if len(choices) == 1 or sum(candidate.sharded for candidate in choices) > _MOST_OPENED:
        return choices
    return [candidate for candidate in choices if _holds_weights(candidate)] or choices[:1]


def _holds_weights(candidate: Candidate) -> bool:
    """A candidate that does not open may be the one that the user wants, so it counts."""
    if _is_another_programs(candidate):
        return candidate.sharded
    try:
        checkpoint = candidate.read()
    except Error:
        return True
    return bool(weight_groups(checkpoint) or checkpoint.problems)


def _is_another_programs(candidate: Candidate) -> bool:
    """Whether only the extension is a checkpoint's, as with a tokenized data set in `train.bin`."""
    format = candidate.format
    if not format.shares_extensions or not format.recognises or candidate.index:
        return False
    first = candidate.files[0].open()
    may_be_damaged = first.size < _SHORTEST_FILE or first.is_lfs_pointer() or is_named_as_consolidated(candidate)
    return not (format.recognises(first) or may_be_damaged)


def _pointed_at(choices: list[Candidate], notes: Notes) -> list[Candidate]:
    """Of sibling folders, the one that a file such as DeepSpeed's `latest` names."""
    for choice in choices:
        parent = choice.folders[0].parent
        siblings = [
            each for each in choices if each.format is choice.format and each.subpath[:-1] == choice.subpath[:-1]
        ]
        pointer = next((parent / name for name in choice.format.pointers if (parent / name).is_file()), None)
        if (
            pointer
            and len(siblings) > 1
            and choice.subpath[-1:] == (pointer.open().read(0, 256).decode("latin1").strip(),)
        ):
            notes.tell(f"Took {choice}, which {pointer} names.")
            return [each for each in choices if each is choice or each not in siblings]
    return choices


def _as_ranks_of_one_job(choices: list[Candidate]) -> list[Candidate]:
    """checkpoint_0.pt and checkpoint_1.pt are named as steps are, but may say inside that they are two ranks."""
    kinds = {
        (choice.format, choice.subpath, re.sub("[0-9]+", "*", choice.pattern), len(choice.files)) for choice in choices
    }
    if len(kinds) > 1 or choices[0].whole_folder or len(choices[0].files) > 1:
        return choices
    joined = replace(choices[0], files=[choice.files[0] for choice in choices], sharded=True)
    with suppress(Error):
        if (choices[0].read().ranks or 1) >= len(choices) and joined.read().format.endswith("-ranks"):
            return [joined]
    return choices


def _without_copies(choices: list[Candidate], notes: Notes) -> list[Candidate]:
    """Of one step's copies, keep the sharded one; of consolidated ones, the one that transformers would load."""
    preferred = [candidate for candidate in choices if candidate.sharded]
    if not preferred:
        preferred = [choice for choice in choices if choice.format.is_output and is_named_as_consolidated(choice)]
    if len(preferred) != 1:
        return choices
    best = preferred[0]
    others = [candidate for candidate in choices if candidate is not best]
    if not others or not all(_is_copy_of(best, other) for other in others):
        return choices
    kind = "sharded checkpoint" if best.sharded else "safetensors weights"
    notes.tell(f"Took the {kind} in {best}, and not the copy in {some(other.place for other in others)}.")
    return [best]


def _is_copy_of(best: Candidate, other: Candidate) -> bool:
    # The Trainer and ms-swift write their copy beside the folder that DeepSpeed or Megatron names for the same step.
    is_beside_tag = other.subpath == best.subpath[:-1] and _is_one_save(best, other.folders[0])
    if (step_names(other) != step_names(best) and not is_beside_tag) or not is_named_as_consolidated(other):
        return False
    if best.sharded:
        return True
    both_or_neither_adapter = _is_an_adapter(other) == _is_an_adapter(best)
    return both_or_neither_adapter and other.subpath in (best.subpath, ("original",))


def _is_an_adapter(candidate: Candidate) -> bool:
    """Under PEFT, the Trainer's pytorch_model_fsdp.bin holds just the adapter too."""
    if not candidate.pattern.startswith("pytorch_model_fsdp"):
        return candidate.pattern.startswith("adapter")
    with suppress(Error):
        return any(".lora_" in dotted(path) for path in candidate.read().tensors)
    return False


def _is_one_save(inner: Candidate, folder: Place) -> bool:
    is_a_step = re.fullmatch(r"checkpoint-[0-9]+", folder.name) is not None
    return is_a_step or any((folder / name).is_file() for name in inner.format.pointers)
