"""Keeps the cost of hashing what a pickle holds in proportion to the pickle's size."""

import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

from fsdpconv import limits

_SPARE_SECONDS = 1.0
# Some ten times what a pickle that is nothing but such keys takes.
_SECONDS_A_BYTE = 2e-6


class Hasher:
    """Puts one pickle's items into its dicts and sets."""

    def __init__(self, pickle_size: int) -> None:
        self._seconds = _SPARE_SECONDS + _SECONDS_A_BYTE * pickle_size

    def update(self, container: Any, items: Sequence[Any]) -> None:
        """For a dict, the items are keys and values in turn."""
        is_set = type(container) is set
        keys = items if is_set else items[::2]
        # Python salts a string's hash, so none can be aimed.
        are_names = {str}.issuperset(map(type, keys)) and max(map(len, keys), default=0) <= limits.NAME_LENGTH
        checked = keys if are_names else self._timed(keys)
        container.update(checked if is_set else zip(checked, items[1::2], strict=True))

    def _timed(self, keys: Sequence[Any]) -> Iterator[Any]:
        """Numbers can be chosen so that all have one hash, and only the clock shows every way of doing that."""
        for first in range(0, len(keys), 16):
            started = time.thread_time()
            batch = keys[first : first + 16]
            require_small_tuples(batch)
            yield from batch
            self._seconds -= time.thread_time() - started
            if self._seconds < 0:
                raise ValueError("its keys take far too long to hash")


def require_small_tuples(objects: Iterable[Any], most_items: int = limits.KEY_ITEMS) -> None:
    """Hashing a tuple visits its items recursively, and a shared one as often as it is held.

    The unpickler sees to the keys that it uses. Whoever makes a key of another part of a pickle calls this first.
    """
    for _ in range(limits.NESTING):
        tuples = [each for each in objects if type(each) in (tuple, frozenset)]
        most_items -= sum(map(len, tuples))
        if not tuples or most_items < 0:
            break
        objects = chain.from_iterable(tuples)
    if tuples:
        raise ValueError("its tuples are nested past the limit")
