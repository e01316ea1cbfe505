"""What the name of a run's checkpoint says: its step, its place in time, and how the run names them all."""

import re
from typing import NamedTuple

from fsdpconv.regexes import regex

_NUMBER = r"[-_=.]?([0-9]{1,18})(k(?![a-z]))?"
_EPOCH = regex(rf"(?<![a-z])(?:epoch|ep){_NUMBER}", re.I)
# Best first: epoch=2-step=500 or ep2-ba500, checkpoint-500, 0000500, epoch_2.
_COUNTERS = (
    regex(rf"(?:step|iter|iteration|(?<![a-z])ba)s?{_NUMBER}", re.I),
    regex(rf"(?:checkpoint|ckpt)(?:-[0-9]{{1,3}}(?=-[0-9]+$))?{_NUMBER}", re.I),  # Also checkpoint-EPOCH-STEP.
    regex(r"^([0-9]{1,18})()(?:\.\w+)?$"),
    _EPOCH,
)
_TEMPORARY = regex(r"^(tmp|temp)[-_.]|[-_.](tmp|temp|unfinished|incomplete)$", re.I)
# Lightning adds these to a name that it has used before, and to its newest.
_VARIANT = regex(r"-v([0-9]{1,9})$|-last$")


class StepName(NamedTuple):
    order: tuple[int, int]
    """The epoch, since some trainers count steps within one, and the step."""
    version: int
    counts_epochs: bool
    form: str
    """Equal for the checkpoints of one run."""
    is_temporary: bool

    @property
    def number(self) -> int:
        return self.order[1]


def parse_step(name: str) -> StepName | None:
    plain = _TEMPORARY.sub("", name)
    for pattern in _COUNTERS:
        if matches := list(pattern.finditer(plain)):
            number = int(matches[-1][1]) * (1000 if matches[-1][2] else 1)
            epoch, variant = _EPOCH.search(plain), _VARIANT.search(plain)
            form = re.sub(r"[0-9]+(\.[0-9]+)?(k(?![a-z]))?", "#", _VARIANT.sub("", plain))
            version = int(variant[1] or 0) if variant else 0
            return StepName((int(epoch[1]) if epoch else 0, number), version, pattern is _EPOCH, form, plain != name)
    return None


def step_number(name: str) -> int | None:
    step = parse_step(name)
    return step.number if step else None
