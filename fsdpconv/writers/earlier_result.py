"""Whether a folder holds what a plan would write, mostly without reading either in full."""

from collections.abc import Iterator

from fsdpconv.parallel import ThreadPool
from fsdpconv.storage.base import Place
from fsdpconv.writers.plan import Plan, PlannedFile
from fsdpconv.writers.streaming import has_contents

_SAMPLE = 64
_MOST_COSTLY_SAMPLES = 8


def first_difference(folder: Place, plan: Plan, sources_changed_at: float, pool: ThreadPool) -> str | None:
    """The name of a file that is not as planned.

    Other options show in a header, in a small file, or all over a tensor, so samples find them. A source that has been
    touched since the result was written may differ in any one value, and so is compared in full.
    """
    names = set(plan.names)
    if older := [name for name in folder.listing()[1] if plan.replaces(name) and name not in names]:
        return older[0]
    for planned in sorted(plan.files, key=lambda planned: planned.size):
        place = folder / planned.name
        if not place.is_file() or (file := place.open()).size != planned.size:
            return planned.name
        samples = _samples(planned, is_costly=file.remote or pool.is_remote)
        if any(file.read(offset, len(data)) != data for offset, data in samples):
            return planned.name
        is_older = file.written_at is not None and file.written_at <= sources_changed_at
        if planned.data is None and is_older and not has_contents(planned, file.read, pool):
            return planned.name
    return None


def _samples(planned: PlannedFile, *, is_costly: bool) -> Iterator[tuple[int, bytes | bytearray]]:
    """Each header, and the middle of each tensor, with its offset."""
    step = -(-len(planned.segments) // _MOST_COSTLY_SAMPLES) if is_costly else 1
    offset = 0
    for number, segment in enumerate(planned.segments):
        if isinstance(segment, bytes):
            yield offset, segment
        elif number % step == 0:
            middle = segment.numel // 2
            yield offset + middle * segment.dtype.size, segment.read(middle, min(_SAMPLE, segment.numel - middle))
        offset += len(segment) if isinstance(segment, bytes) else segment.nbytes
