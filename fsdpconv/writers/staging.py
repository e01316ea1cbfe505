"""The hidden folder in which a result is built, by one process or many, before it becomes OUT.

lock                        exclusive for a lone run, shared among workers
<fingerprint>-of-<parts>/   one conversion; another source or other options get another folder
    state.json              format version, and the boot in which the shards were written
    files/                  finished files, each of which arrives by rename
    overflow-<shard>        a cast overflowed in that shard
    done-<part>             a worker has finished its share
    clearing/, installing/  what `files` is called while it moves into an OUT that already exists
"""

import os
import shutil
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fsdpconv import jsonfile
from fsdpconv.errors import OutputError
from fsdpconv.writers import disk
from fsdpconv.writers.destination import STAGING, Destination
from fsdpconv.writers.lock import Lock
from fsdpconv.writers.plan import Plan

FORMAT_VERSION = 1
_PHASES = ("clearing", "installing")


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold Ctrl-C back until the block is over."""
    if threading.current_thread() is not threading.main_thread() or not callable(signal.getsignal(signal.SIGINT)):
        yield
        return
    received: list[int] = []
    previous = signal.signal(signal.SIGINT, lambda number, _: received.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
    if received:
        signal.raise_signal(signal.SIGINT)


def _root_for(out: Path) -> Path:
    """Beside an OUT that does not exist, so that none appears early; else inside, as OUT may be a mount point."""
    beside = out.parent / f".{out.name[:60]}{STAGING}"
    return out / STAGING if out.is_dir() and not beside.is_dir() else beside


class Staging:
    def __init__(self, destination: Destination, fingerprint: str, parts: int) -> None:
        self._destination, self._parts = destination, parts
        self.root = _root_for(destination.path)
        self.work = self.root / f"{fingerprint}-of-{parts}"
        self.files = self.work / "files"
        self._new_parents = [folder for folder in self.root.parents if not folder.exists()]
        self._lock: Lock | None = None
        self._commit_lock: Lock | None = None
        self.discarded = False
        """Whether another conversion's leftovers were removed."""
        self.trusted = True
        """Whether the shards that are already there surely reached the disk or are still in the cache."""

    def open(self, *, resume: bool) -> None:
        """Raises FileNotFoundError if another process is just removing the folder."""
        self.root.mkdir(parents=True, exist_ok=True)
        lock = Lock(self.root / "lock")
        try:
            if not lock.acquire(shared=self._parts > 1):
                raise OutputError(
                    f"Another fsdpconv is writing {self._destination.label}. Wait for it; "
                    f"if it is dead, delete {self.root}."
                )
        except BaseException:
            lock.close()
            raise
        self._lock = lock
        for other in [folder for folder in self.root.iterdir() if folder.is_dir() and folder != self.work]:
            if self._parts > 1 and other.suffix == ".draft":
                continue
            if self._parts > 1 and not other.name.endswith("-of-1"):
                raise OutputError(
                    f"{self.root} holds parts of a conversion with another source, other options or another number "
                    "of workers. Give every worker the same command, or delete that folder to start again."
                )
            shutil.rmtree(other, ignore_errors=True)
            self.discarded = True
        if self.work.exists() and not (resume and (self._parts > 1 or self._is_whole())):
            shutil.rmtree(self.work)
        if not self.work.exists():
            self._create()
        state = jsonfile.parse_object((self.work / "state.json").read_bytes() or b"{}", self.work / "state.json")
        if state.get("version", FORMAT_VERSION) != FORMAT_VERSION:
            raise OutputError(f"{self.root} was written by a newer fsdpconv. Upgrade, or delete it to start again.")
        # Workers flush every shard, since they share them through a network file system.
        self.trusted = self._parts > 1 or (state.get("boot") is not None and state["boot"] == disk.boot_id())
        self._commit_lock = Lock(self.work / "commit.lock")

    def _is_whole(self) -> bool:
        """False after a kill that fell between committing and tidying up."""
        return (self.work / "state.json").exists() and (self.files.exists() or self.is_committing())

    def is_committing(self) -> bool:
        return any((self.work / phase).exists() for phase in _PHASES)

    def has_progress(self) -> bool:
        return self.is_committing() or any(self.files.glob("*.safetensors"))

    def discard_if_idle(self) -> None:
        """Remove what a process left that died after committing."""
        with suppress(OSError):
            lock = Lock(self.root / "lock")
            try:
                self._lock = lock if lock.acquire() else None
            finally:
                if self._lock is None:
                    lock.close()
            self.close(keep=False)

    def _create(self) -> None:
        """By rename, so that of several workers one makes the folder and none sees it half made."""
        draft = self.root / f"{os.urandom(6).hex()}.draft"
        (draft / "files").mkdir(parents=True)
        (draft / "state.json").write_bytes(jsonfile.render({"version": FORMAT_VERSION, "boot": disk.boot_id()}))
        try:
            os.rename(draft, self.work)
        except OSError:
            shutil.rmtree(draft, ignore_errors=True)
            if not self.work.exists():
                raise

    def temporary(self, name: str) -> Path:
        """Where to write a file. A dead run's attempts at it are removed."""
        flat = name.replace("/", "_")
        for stale in self.work.glob(f"{flat}.*.tmp") if name.endswith(".safetensors") else ():
            stale.unlink(missing_ok=True)
        return disk.temporary_name(self.work / flat)

    def accept(self, temporary: Path, name: str) -> None:
        if "/" in name:
            (self.files / name).parent.mkdir(exist_ok=True)
        os.replace(temporary, self.files / name)

    def overflow_mark(self, name: str) -> Path:
        return self.work / f"overflow-{name}"

    def is_done(self, part: int) -> bool:
        return (self.work / f"done-{part}").exists() or not self.files.exists()

    def mark_done(self, part: int) -> bool:
        """Whether every worker is now done."""
        with suppress(FileNotFoundError):
            (self.work / f"done-{part}").touch()
            return sum(name.startswith("done-") for name in os.listdir(self.work)) == self._parts
        return False

    def commit(self, plan: Plan, *, durable: bool) -> bool:
        """Make the staged files OUT, or finish doing so for a process that died. False if another process is."""
        assert self._commit_lock is not None
        out, (clearing, installing) = self._destination, (self.work / phase for phase in _PHASES)
        try:
            if not self._commit_lock.acquire():
                return False
        except FileNotFoundError:
            return False
        if self.files.exists():
            out.admit(plan)
            for folder in {(self.files / name).parent for name in plan.names} if durable else ():
                disk.flush(folder)
            try:
                # The rename is the claim: it has one winner even where locks do not reach other machines.
                os.rename(self.files, clearing if out.path.exists() else out.path)
            except FileNotFoundError:
                return False
        if clearing.exists():
            out.clear(plan, durable=durable)
            os.rename(clearing, installing)
        if installing.exists():
            out.install(installing, plan, durable=durable)
        if not all((out.path / name).exists() for name in plan.names):
            raise OutputError(f"{self.root} has lost its files. Delete it, and run the conversion again.")
        for folder in (out.path.parent, *(parent.parent for parent in self._new_parents)) if durable else ():
            disk.flush(folder)
        return True

    def close(self, *, keep: bool) -> None:
        if self._commit_lock:
            self._commit_lock.close()
        if self._lock:
            if not keep:
                for folder in (self.work, *self.root.glob("*.draft")):
                    shutil.rmtree(folder, ignore_errors=True)
            empty = False
            with suppress(OSError):
                empty = not any(path.is_dir() for path in self.root.iterdir())
            self._lock.close(remove=empty)
        self._lock = self._commit_lock = None
        for folder in (self.root, *self._new_parents):
            with suppress(OSError):
                folder.rmdir()
