"""What a step lacks that its own files cannot show, and the steps beside it can."""

import re

from fsdpconv.errors import Error
from fsdpconv.readers.finding.hints import is_named_as_consolidated, is_named_as_state
from fsdpconv.readers.finding.search import search
from fsdpconv.readers.format import Candidate
from fsdpconv.regexes import regex
from fsdpconv.storage.base import Place

_SECOND_MODEL = regex(r"(^|[/_.-])(?i:critic|ema|swa|ref|reference|reward|rm|teacher|value)(?![a-z])")
# These say how many files they have.
_SELF_DESCRIBING = ("dcp", "deepspeed", "megatron-ranks", "nanotron")


def name_of(candidate: Candidate) -> str:
    """The same in every step."""
    return re.sub(
        r"[0-9]+",
        "*",
        "/".join(candidate.subpath if candidate.whole_folder else (*candidate.subpath, candidate.pattern)),
    )


def weight_sets(places: list[Place]) -> dict[str, Candidate]:
    try:
        return {name_of(candidate): candidate for candidate in search(places) if not is_named_as_state(candidate)}
    except Error:
        return {}


def is_second_model(candidate: Candidate) -> bool:
    """Whether it is named as the weights that trainers save beside the model."""
    return _SECOND_MODEL.search(name_of(candidate)) is not None


def needs_a_first_model(candidate: Candidate, *, is_alone: bool) -> bool:
    """A run may train a reward model, or save nothing but its EMA. One step alone does not show the latter."""
    name = name_of(candidate).lower()
    return "critic" in name or (is_alone and not re.search(r"reward|rm\b", name))


def may_be_the_model(other: Candidate, own: Candidate) -> bool:
    """Whether weights that only another step has may be the model's, and `own` those of something beside it."""
    # Anyone may have put a gathered copy or an export beside the earlier weights. A trainer writes shards.
    is_copy = is_named_as_consolidated(other) and not other.sharded and (own.sharded or is_named_as_consolidated(own))
    return not is_copy and not is_second_model(other) and 2 * _size(other) >= _size(own)


def _size(candidate: Candidate) -> int:
    return sum(file.open().size for file in candidate.files)


def has_fewer_ranks(own: Candidate, counterpart: Candidate) -> bool:
    """Fewer files alone show nothing, since a job can be restarted on fewer ranks. It then saves as much as before."""
    if len(own.files) >= len(counterpart.files) or own.format.name in _SELF_DESCRIBING:
        return False
    try:
        now, before = own.read(), counterpart.read()
    except Error:
        return False
    if now.shapes_inferred or now.format.endswith("-ranks"):
        return sum(t.numel for t in now.tensors.values()) < sum(t.numel for t in before.tensors.values())
    # Each file holds whole tensors, or an equal slice of flat ones.
    return len(now.tensors) < len(before.tensors) or _size(own) < _size(counterpart) * (
        1 - 0.5 / len(counterpart.files)
    )
