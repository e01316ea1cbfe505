"""Stretches of work that Ctrl-C and other signals must not cut short."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from fsdpconv.parallel import ENDING_SIGNALS


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold them back until the block is over, where they would be raised as exceptions."""
    is_main = threading.current_thread() is threading.main_thread()
    numbers = [number for number in (signal.SIGINT, *ENDING_SIGNALS) if is_main and callable(signal.getsignal(number))]
    received: list[int] = []
    previous = {number: signal.signal(number, lambda number, _: received.append(number)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    if received:
        signal.raise_signal(received[0])
