"""Stages a plan's files beside OUT or inside it, and commits them by renaming."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from fsdpconv.codes import Code
from fsdpconv.errors import DamagedError, OutputError
from fsdpconv.notes import Notes
from fsdpconv.parallel import ThreadPool
from fsdpconv.writers.plan import Part, Plan, PlannedFile
from fsdpconv.writers.sinks.local import disk
from fsdpconv.writers.sinks.local.destination import Destination
from fsdpconv.writers.sinks.local.files import Digest, is_copy_of, reads_back, write_file
from fsdpconv.writers.sinks.local.interrupts import uninterrupted
from fsdpconv.writers.sinks.local.staging import Staging
from fsdpconv.writers.sinks.sink import Outcome, SinkOptions

_ATTEMPTS = 3


class LocalSink:
    def __init__(
        self, destination: Destination, plan: Plan, options: SinkOptions, pool: ThreadPool, notes: Notes
    ) -> None:
        self.label = destination.label
        self._destination, self._plan, self._options, self._pool, self._notes = destination, plan, options, pool, notes
        self._staging = self._new_staging()
        self._keep = options.continues
        self._awaited: list[int] = []
        self._is_last = False
        self._in_hand: list[PlannedFile] = []

    def _new_staging(self) -> Staging:
        return Staging(self._destination, self._plan, self._options)

    def dry_run(self) -> None:
        with disk.writing(self.label):
            if self._options.continues and self._holds_result():
                self._notes.tell(f"{self.label} already holds exactly this result.")
                return
            self._admit()
            share = self._plan.share(self._options.part)
            kept = [file for file in share if self._options.continues and (self._staging.files / file.name).exists()]
            disk.require_space(self._destination.path, sum(file.size for file in share if file not in kept))

    @contextmanager
    def opened(self) -> Iterator[bool]:
        with disk.writing(self.label):
            try:
                yield self._open()
            except DamagedError:  # A CRC fails with its last byte, and earlier ones may be in finished files.
                for file in self._in_hand:
                    (self._staging.files / file.name).unlink(missing_ok=True)
                raise
            finally:
                self._close(keep=self._keep)

    def _open(self) -> bool:
        for _ in range(_ATTEMPTS):
            self._staging = self._new_staging()
            if self._options.continues and self._holds_result():
                self._adopt_result()
                return False
            if self._open_staging():
                return True
        raise OutputError(f"Other runs keep changing {self.label}. Wait for them, then run again.")

    def _admit(self) -> None:
        if not (self._options.continues and self._staging.is_committing()):
            self._destination.admit(self._plan)

    def _open_staging(self) -> bool:
        """False if another process committed or tidied up meanwhile, so that the situation must be looked at again."""
        existed = self._destination.path.exists()
        self._admit()
        try:
            with uninterrupted():
                self._staging.open(resume=self._options.continues)
        except FileNotFoundError:
            self._close(keep=self._keep)
            return False
        if self._destination.path.exists() != existed:
            self._close(keep=False)
            return False
        if self._options.resume and self._staging.discarded:
            self._notes.report(
                Code.RESTARTED, "The source or the options changed since the interrupted run, so it starts again."
            )
        return True

    def _close(self, *, keep: bool) -> None:
        with uninterrupted():
            self._staging.close(keep=keep and (self._options.part.of > 1 or self._staging.has_progress()))

    def _holds_result(self) -> bool:
        """A worker that is run again may find that the others have finished the job."""
        out, plan = self._destination, self._plan
        if not all((out.folder / name).is_file() for name in plan.names) or set(out.outgoing(plan)) - set(plan.names):
            return False
        smallest_first = sorted(plan.files, key=lambda file: file.size)
        return all(is_copy_of(file, out.folder / file.name, self._pool.unwatched()) for file in smallest_first)

    def _adopt_result(self) -> None:
        if self._options.fsync:
            disk.flush_all(self._destination.folder, self._plan.names)
        self._staging.discard_if_idle()

    def shares(self) -> Iterator[list[PlannedFile]]:
        staging, own = self._staging, self._options.part
        yield from self._share(own)
        self._awaited = staging.awaited()
        self._is_last = not self._awaited and staging.become_committer()
        if self._is_last:  # It answers for any share that another release finished, or that was not verified.
            for number in range(own.of):
                if number != own.number:
                    yield from self._share(Part(number, own.of))

    def _share(self, part: Part) -> Iterator[list[PlannedFile]]:
        staging = self._staging
        if part.of > 1 and staging.is_done(part.number, verified=self._options.read_back):
            return
        if staging.files.exists():  # Otherwise the commit has begun.
            staging.mark_begun(part.number)
            self._in_hand = self._plan.share(part)
            yield self._in_hand
        staging.mark_done(part.number, verified=self._options.read_back)

    def has(self, file: PlannedFile) -> bool:
        staging, path = self._staging, self._staging.files / file.name
        if file.data is not None or not path.exists() or path.stat().st_size != file.size:
            return False
        if self._options.fsync:
            disk.flush(path)
        if staging.trusted and not self._options.read_back and not staging.damage_mark(file.name).exists():
            return True
        return is_copy_of(file, path, self._pool.unwatched())

    def expect(self, files: Sequence[PlannedFile]) -> None:
        streamed = [file for file in files if file.data is None]
        for file in streamed:
            self._staging.remove_attempts(file.name)
        needed = sum(file.size for file in streamed)
        disk.require_space(self._staging.root, needed)
        self._pool.expect(2 * needed if self._options.read_back else needed)

    def write(self, file: PlannedFile) -> None:
        options, temporary = self._options, self._staging.temporary(file.name)
        try:
            digest: Digest = []
            write_file(file, temporary, self._pool, digest if options.read_back else None, will_flush=options.fsync)
            if options.fsync or options.read_back:
                disk.flush(temporary, evict=options.read_back)
            if options.read_back and not reads_back(temporary, digest, self._pool):
                raise OutputError(
                    f"{file.name} reads back differently from what was written. Suspect the disk or the memory."
                )
            if file.data is None and options.has_seen_damage():
                self._staging.damage_mark(file.name).touch()
            self._staging.accept(temporary, file.name)
        finally:
            temporary.unlink(missing_ok=True)

    def commit(self) -> Outcome:
        staging = self._staging
        if not staging.work.exists():  # Another worker has committed, and tidied up.
            if not self._destination.path.exists():
                raise OutputError(f"{staging.root} has lost its files. Run every worker again.")
            return Outcome(complete=True)
        if not self._is_last:
            return Outcome(complete=False, awaited=self._awaited)
        with uninterrupted():
            committed = staging.commit(durable=self._options.fsync)
            self._keep = not committed
        return Outcome(committed)
