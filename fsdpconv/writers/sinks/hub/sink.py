"""Converts onto the Hub. Its client hashes a file before it sends it, so one shard is written as another is sent."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from fsdpconv.notes import Notes
from fsdpconv.parallel import ThreadPool, in_background, result_of
from fsdpconv.writers.plan import Plan, PlannedFile
from fsdpconv.writers.sinks.hub.upload import Commit, Target, require_within_limits
from fsdpconv.writers.sinks.local import disk
from fsdpconv.writers.sinks.local.files import write_file
from fsdpconv.writers.sinks.local.lock import Lock
from fsdpconv.writers.sinks.sink import Outcome

_PREFIX = "fsdpconv-push-"


@contextmanager
def _scratch_folder() -> Iterator[Path]:
    """Also removes those of pushes that were killed."""
    for old in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/lock"):
        with suppress(OSError):
            if (lock := Lock(old)).acquire() and len(list(old.parent.iterdir())) > 1:
                shutil.rmtree(old.parent)
            lock.close()
    with tempfile.TemporaryDirectory(prefix=_PREFIX) as name:
        lock = Lock(Path(name, "lock"))
        try:
            lock.acquire()
            yield Path(name)
        finally:
            lock.close()


class HubSink:
    def __init__(self, target: Target, plan: Plan, pool: ThreadPool, notes: Notes) -> None:
        self.label, self._target, self._plan, self._pool, self._notes = target.repo_id, target, plan, pool, notes
        self._sending: Future[None] | None = None
        self.url: str | None = None
        self.removed: list[str] = []

    def dry_run(self) -> None:
        require_within_limits({file.name: file.size for file in self._plan.files})

    @contextmanager
    def opened(self) -> Iterator[bool]:
        self.dry_run()
        with _scratch_folder() as self._folder:
            disk.require_space(self._folder, sum(sorted(file.size for file in self._plan.streamed)[-2:]))
            self._commit = Commit(self._target, self._plan.names, self._notes)
            self._commit.add({file.name: file.data for file in self._plan.files if file.data is not None})
            yield True

    def shares(self) -> Iterator[list[PlannedFile]]:
        yield self._plan.streamed

    def has(self, file: PlannedFile) -> bool:
        """The Hub knows a shard by its hash, which takes writing it."""
        return False

    def expect(self, files: Sequence[PlannedFile]) -> None:
        self._pool.expect(sum(file.size for file in files))

    def write(self, file: PlannedFile) -> None:
        path = self._folder / file.name.replace("/", "_")
        with disk.writing(f"{path} (TMPDIR chooses the folder)"):
            write_file(file, path, self._pool)
        self._wait()
        self._sending = in_background(partial(self._send, file.name, path))

    def _send(self, name: str, path: Path) -> None:
        self._commit.add({name: path})
        path.unlink()

    def _wait(self) -> None:
        if self._sending:
            result_of(self._sending)

    def commit(self) -> Outcome:
        self._wait()
        self.url, self.removed = self._commit.finish(), self._commit.removed
        return Outcome(complete=True)
