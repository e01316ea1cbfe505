"""The hidden folder in which a result is built, by one process or many, before it becomes OUT.

lock                        exclusive for a lone run, shared among workers
<fingerprint>-of-<parts>/   one conversion; another source or other options get another folder
    state.json              format version, release, the boot in which the shards were written, whether they are
                            flushed, and for --step all the run
    files/                  finished files, each of which arrives by rename
    overflow-<shard>        a cast overflowed, or other values had a problem, by the end of that shard
    done-<part>             a worker has finished its share; holds its fingerprint, and whether it verified
    clearing/, installing/  what `files` is called while it moves into an OUT that already exists

Fingerprints differ between releases. So another release's folder is taken over, whatever its fingerprint, and each
shard in it is compared with the source before it is kept.
"""

import glob
import hashlib
import os
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from fsdpconv import jsonfile
from fsdpconv.errors import Error, OutputError
from fsdpconv.version import VERSION
from fsdpconv.writers.plan import Plan
from fsdpconv.writers.sinks.local import disk
from fsdpconv.writers.sinks.local.destination import STAGING, Destination
from fsdpconv.writers.sinks.local.files import is_copy_of
from fsdpconv.writers.sinks.local.lock import Lock
from fsdpconv.writers.sinks.sink import SinkOptions

FORMAT_VERSION = 1
_STATE = "state.json"
_LONGEST_NAME = 60
_PHASES = ("clearing", "installing")


def _root_for(out: Path) -> Path:
    """Beside an OUT that does not exist, so that none appears early; else inside, as OUT may be a mount point."""
    name = os.fsencode(out.name)
    if len(out.name) > _LONGEST_NAME or len(name) > 3 * _LONGEST_NAME:  # File names have a limit, counted in bytes.
        stem = f"{name[:_LONGEST_NAME].decode(errors='ignore')}-{hashlib.sha256(name).hexdigest()[:16]}"
    else:
        stem = out.name
    beside = out.parent / f".{stem}{STAGING}"
    return out / STAGING if out.is_dir() and not beside.is_dir() else beside


def _flattened(name: str) -> str:
    """A planned name as one step of a path, short enough to be added to."""
    return name.replace("/", "_")[-_LONGEST_NAME:]


def _read_state(work: Path) -> dict[str, Any]:
    # A power cut may have left it empty, or as zeros.
    state = jsonfile.parse_object((work / _STATE).read_bytes().strip(b"\0") or b"{}", work / _STATE)
    if state.get("version", FORMAT_VERSION) != FORMAT_VERSION:
        raise OutputError(f"{work.parent} was written by a newer fsdpconv. Upgrade, or delete it to start again.")
    return state


def _write_state(work: Path, **fields: object) -> None:
    temporary = disk.temporary_name(work / _STATE)
    temporary.write_bytes(jsonfile.render({"version": FORMAT_VERSION, "release": VERSION, **fields}))
    os.replace(temporary, work / _STATE)


def discard_abandoned(folder: Path, run: str, wanted: Collection[str]) -> None:
    """Remove what a killed job on this run left in `folder` for any step but the `wanted` ones."""
    spared = {_root_for(folder / name) for name in wanted}
    for root in {*folder.glob(f".*{STAGING}"), *folder.glob(f"*/{STAGING}")} - spared:
        with suppress(OSError, Error):
            works = [work for work in root.iterdir() if (work / _STATE).exists()]
            # In the middle of a commit, these are the only copy of some of the model's files.
            is_committing = any((work / phase).exists() for work in works for phase in _PHASES)
            if works and not is_committing and all(_read_state(work).get("run") == run for work in works):
                lock = Lock(root / "lock")
                try:
                    if lock.acquire():
                        shutil.rmtree(root)
                finally:
                    lock.close()


class Staging:
    def __init__(self, destination: Destination, plan: Plan, options: SinkOptions) -> None:
        self._destination, self._plan, self._options = destination, plan, options
        self._fingerprint, self._parts = options.fingerprint, options.part.of
        self.root = _root_for(destination.path)
        self.work = self.root / f"{self._fingerprint}-of-{self._parts}"
        self.files = self.work / "files"
        self._new_parents = [folder for folder in self.root.parents if not folder.exists()]
        self._lock: Lock | None = None
        self._commit_lock: Lock | None = None
        self._is_committer = False
        self.discarded = False
        """Whether another conversion's leftovers were removed."""
        self.trusted = True
        """Whether the shards that are already there surely hold what this run would write."""

    def open(self, *, resume: bool) -> None:
        """Raises FileNotFoundError if another process is just removing the folder."""
        self.root.mkdir(parents=True, exist_ok=True)
        self._take_lock()
        if resume and not self.work.exists():
            self._inherit()
        self._discard_other_conversions()
        if self.work.exists() and not (resume and (self._parts > 1 or self._is_whole())):
            shutil.rmtree(self.work)
        if not self.work.exists():
            self._create()
        state = _read_state(self.work)
        is_own = state.get("release") == VERSION and not state.get("inherited")
        # Workers run on other machines, so their shards are trusted only if they were flushed.
        is_flushed = self._parts > 1 and bool(state.get("flushed"))
        is_intact = is_flushed or (state.get("boot") is not None and state["boot"] == disk.boot_id())
        self.trusted = is_own and is_intact
        self._commit_lock = Lock(self.work / "commit.lock")

    def _take_lock(self) -> None:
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

    def _discard_other_conversions(self) -> None:
        for other in [folder for folder in self.root.iterdir() if folder.is_dir() and folder != self.work]:
            if self._parts > 1 and (other.suffix == ".draft" or not other.exists()):
                continue  # Another worker is just making the folder, or has just taken it over.
            if self._parts > 1 and not other.name.endswith("-of-1"):
                raise OutputError(
                    f"{self.root} holds parts of a conversion with another source, other options or another number "
                    "of workers. Give every worker the same command, or delete that folder to start again."
                )
            shutil.rmtree(other, ignore_errors=True)
            self.discarded = True

    def _inherit(self) -> None:
        """Take over the work that another release left for this OUT."""
        # 0.1.0 cut a long name short, so that what it left there may be another OUT's.
        out = self._destination.path
        shared_root = out.parent / f".{out.name[:_LONGEST_NAME]}{STAGING}"
        earlier = self._left_by_another_release(self.root)
        if not earlier and len(out.name) > _LONGEST_NAME and os.path.isdir(shared_root):
            earlier = [work for work in self._left_by_another_release(shared_root) if self._holds_our_shards(work)]
        for work in earlier[:1]:
            with suppress(FileNotFoundError):  # Another worker was first.
                os.rename(work, self.work)
                _write_state(self.work, inherited=True)
                for phase in _PHASES:  # Nothing of it may reach OUT before it has been compared.
                    if (self.work / phase).exists():
                        os.rename(self.work / phase, self.files)
            if work.parent != self.root and os.listdir(work.parent) == ["lock"]:
                shutil.rmtree(work.parent, ignore_errors=True)

    def _left_by_another_release(self, root: Path) -> list[Path]:
        works = [work for work in root.glob(f"*-of-{self._parts}") if (work / _STATE).exists()]
        return [work for work in works if _read_state(work).get("release") != VERSION]

    def _holds_our_shards(self, work: Path) -> bool:
        finished = [file for file in self._plan.streamed if (work / "files" / file.name).exists()]
        return bool(finished) and all(is_copy_of(file, work / "files" / file.name) for file in finished)

    def _is_whole(self) -> bool:
        """False after a kill that fell between committing and tidying up."""
        return (self.work / _STATE).exists() and (self.files.exists() or self.is_committing())

    def is_committing(self) -> bool:
        return any((self.work / phase).exists() for phase in _PHASES)

    def has_progress(self) -> bool:
        return self.is_committing() or any((self.files / file.name).exists() for file in self._plan.streamed)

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
        _write_state(draft, boot=disk.boot_id(), flushed=self._options.fsync, run=self._options.run)
        try:
            os.rename(draft, self.work)
        except OSError:
            shutil.rmtree(draft, ignore_errors=True)
            if not self.work.exists():
                raise

    def temporary(self, name: str) -> Path:
        """Where to write a file."""
        return disk.temporary_name(self.work / _flattened(name))

    def remove_attempts(self, name: str) -> None:
        """Free the room that a dead run's attempts at a file take."""
        for stale in self.work.glob(f"{glob.escape(_flattened(name))}.*.tmp"):
            stale.unlink(missing_ok=True)

    def accept(self, temporary: Path, name: str) -> None:
        if "/" in name:
            (self.files / name).parent.mkdir(parents=True, exist_ok=True)
        os.replace(temporary, self.files / name)

    def damage_mark(self, name: str) -> Path:
        return self.work / f"overflow-{_flattened(name)}"

    def is_done(self, part: int, *, verified: bool) -> bool:
        """A share that another release finished is not done until it has been compared."""
        with suppress(FileNotFoundError):
            mark = (self.work / f"done-{part}").read_text()
            return mark == self._done_mark(verified=True) or mark == self._done_mark(verified=verified)
        return False

    def _done_mark(self, *, verified: bool) -> str:
        return f"{self._fingerprint} verified" if verified else self._fingerprint

    def mark_begun(self, part: int) -> None:
        (self.work / f"done-{part}").unlink(missing_ok=True)

    def mark_done(self, part: int, *, verified: bool) -> None:
        with suppress(FileNotFoundError):  # Another worker has committed, and tidied up.
            (self.work / f"done-{part}").write_text(self._done_mark(verified=verified))

    def awaited(self) -> list[int]:
        """The parts that no worker has finished."""
        with suppress(FileNotFoundError):
            names = set(os.listdir(self.work))
            return [part for part in range(self._parts) if f"done-{part}" not in names]
        return []

    def become_committer(self) -> bool:
        """False if another process is, or was."""
        if not self._is_committer and self._commit_lock:
            with suppress(FileNotFoundError):
                self._is_committer = self._commit_lock.acquire()
        return self._is_committer

    def commit(self, *, durable: bool) -> bool:
        """Make the staged files OUT, or finish doing so for a process that died. False if another process is."""
        out, plan = self._destination, self._plan
        clearing, installing = (self.work / phase for phase in _PHASES)
        if not self.become_committer() or (self.files.exists() and not self._release_files(durable=durable)):
            return False
        if clearing.exists():
            for folder in (self.work, self.root, self.root.parent) if durable else ():
                disk.flush(folder)  # The way to the new files must be on the disk before any old one goes.
            out.clear(plan, durable=durable)
            os.rename(clearing, installing)
        if installing.exists():
            out.install(installing, plan, durable=durable)
        if not all((out.folder / name).exists() for name in plan.names):
            raise OutputError(f"{self.root} has lost its files. Delete it, and run the conversion again.")
        if durable:
            for folder in (out.path, *self._new_parents):
                disk.flush(folder.parent)
        return True

    def _release_files(self, *, durable: bool) -> bool:
        """Rename `files` to OUT, or to the first phase of moving into it. False if another process was first."""
        out, names = self._destination, set(self._plan.names)
        out.admit(self._plan)
        try:
            if not self.trusted:  # Another release may have planned other files.
                for path in [path for path in self.files.rglob("*") if path.is_file()]:
                    if path.relative_to(self.files).as_posix() not in names:
                        path.unlink()
            if durable:
                # Another worker, or the run that is being resumed, may not have flushed its files.
                disk.flush_all(self.files, names)
            # The rename is the claim: it has one winner even where locks do not reach other machines.
            os.rename(self.files, self.work / _PHASES[0] if out.folder.exists() else out.folder)
        except FileNotFoundError:
            return False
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
