"""Writes a planned folder: stage, check, commit."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from fsdpconv.errors import OutputError
from fsdpconv.notes import Notes
from fsdpconv.parallel import ThreadPool
from fsdpconv.tensors.computed import Cast
from fsdpconv.text import plural
from fsdpconv.writers import disk
from fsdpconv.writers.destination import Destination
from fsdpconv.writers.plan import Plan, Shard
from fsdpconv.writers.shards import holds_shard, write_shard
from fsdpconv.writers.staging import Staging, uninterrupted


def fingerprint(plan: Plan, recipe: Sequence[object]) -> str:
    """Equal for two runs that would write the same bytes. `recipe` is whatever decides the values."""
    digest = hashlib.sha256(repr(recipe).encode())
    for name, data in (*((shard.name, shard.header) for shard in plan.shards), *plan.small_files.items()):
        digest.update(repr((name, len(data))).encode() + data)
    return digest.hexdigest()[:24]


@dataclass
class FolderWriter:
    plan: Plan
    destination: Destination
    fingerprint: str
    pool: ThreadPool
    notes: Notes
    check_source: Callable[[Shard], None] | None
    """With --verify: checks the stored CRCs behind a shard."""
    fsync: bool
    resume: bool
    part: int
    parts: int

    @property
    def _durable(self) -> bool:
        return self.fsync or self.parts > 1

    @property
    def _continues(self) -> bool:
        return self.resume or self.parts > 1

    def run(self) -> bool:
        """Whether OUT is complete, which for a worker depends on the others."""
        with disk.writing(self.destination.label):
            for _ in range(3):
                if self._continues and self._is_already_there():
                    self._adopt()
                    return True
                if (complete := self._attempt()) is not None:
                    return complete
        raise OutputError(f"Other runs keep changing {self.destination.label}. Wait for them, then run again.")

    def _is_already_there(self) -> bool:
        """A worker that is run again may find that the others have finished the job."""
        out = self.destination.path
        if not all((out / name).is_file() for name in self.plan.names):
            return False
        quiet = ThreadPool(self.pool.threads)
        return (
            all((out / name).read_bytes() == data for name, data in self.plan.small_files.items())
            and all(holds_shard(shard, out / shard.name, quiet) for shard in self.plan.shards)
            and {path.name for path in self.destination.doomed(self.plan)} <= set(self.plan.names)
        )

    def _adopt(self) -> None:
        """Accept an OUT that already holds the result, with the checks and flushes that were asked for."""
        out = self.destination.path
        for shard in self.plan.shards:
            if self.check_source:
                self.check_source(shard)
        for path in (*(out / name for name in self.plan.names), out, out.parent) if self.fsync else ():
            disk.flush(path)
        self.notes.tell(f"{self.destination.label} already holds exactly this result.")
        Staging(self.destination, self.fingerprint, self.parts).discard_if_idle()

    def _attempt(self) -> bool | None:
        """None if another process committed or tidied up meanwhile, so that the situation must be looked at again."""
        existed = self.destination.path.exists()
        staging = Staging(self.destination, self.fingerprint, self.parts)
        if not (self._continues and staging.is_committing()):
            self.destination.admit(self.plan)
        keep = self._continues
        try:
            try:
                with uninterrupted():
                    staging.open(resume=self._continues)
            except FileNotFoundError:
                return None
            if self.destination.path.exists() != existed:
                keep = False
                return None
            if self.resume and staging.discarded:
                self.notes.warn("The source or the options changed since the interrupted run, so it starts again.")
            if self.parts == 1 or not staging.is_done(self.part):
                self._write_share(staging)
            self.destination.open_files.require_unchanged()
            if not staging.mark_done(self.part):
                return self.destination.path.exists() and not staging.work.exists()
            with uninterrupted():
                committed = staging.commit(self.plan, durable=self._durable)
                keep = not committed
            return committed
        finally:
            with uninterrupted():
                staging.close(keep=keep and (self.parts > 1 or staging.has_progress()))

    def _write_share(self, staging: Staging) -> None:
        if not staging.files.exists():
            return
        share = self.plan.share(self.part, self.parts)
        todo = [shard for shard in share if not self._is_finished(shard, staging)]
        if len(todo) < len(share):
            self.notes.tell(f"Kept {plural(len(share) - len(todo), 'finished shard')} of the interrupted run.")
        temporaries = [staging.temporary(shard.name) for shard in todo]
        needed = sum(shard.size for shard in todo)
        disk.require_space(staging.root, needed)
        self.pool.expect(needed * (2 if self.check_source else 1))
        for shard, temporary in zip(todo, temporaries, strict=True):
            try:
                self._write(shard, temporary)
                if any(isinstance(tensor, Cast) and tensor.overflowed for tensor in shard.tensors.values()):
                    staging.overflow_mark(shard.name).touch()
                staging.accept(temporary, shard.name)
            finally:
                temporary.unlink(missing_ok=True)
        for name, data in self.plan.small_files.items() if self.part == 0 else ():
            (temporary := staging.temporary(name)).write_bytes(data)
            if self._durable:
                disk.flush(temporary)
            staging.accept(temporary, name)

    def _is_finished(self, shard: Shard, staging: Staging) -> bool:
        path = staging.files / shard.name
        if not path.exists() or path.stat().st_size != shard.size:
            return False
        if self.check_source:
            self.check_source(shard)
        if self.fsync:
            disk.flush(path)
        # Comparing casts the values again, which is how this run learns of an overflow to report.
        if staging.trusted and not self.check_source and not staging.overflow_mark(shard.name).exists():
            return True
        return holds_shard(shard, path, ThreadPool(self.pool.threads))

    def _write(self, shard: Shard, path: Path) -> None:
        if self.check_source:
            self.check_source(shard)
        write_shard(shard, path, self.pool)
        if self._durable or self.check_source:
            disk.flush(path, evict=self.check_source is not None)
        if self.check_source and not holds_shard(shard, path, self.pool):
            self.destination.open_files.require_unchanged()
            raise OutputError(
                f"{shard.name} reads back differently from what was written. Suspect the disk or the memory."
            )
