"""What may be done to OUT, and the order that keeps it from ever being a mix of two models."""

import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from fsdpconv.codes import Code
from fsdpconv.errors import OutputError
from fsdpconv.readers.finding.search import holds_shards
from fsdpconv.readers.series.file_names import names_a_rank
from fsdpconv.storage.open_files import OpenFiles
from fsdpconv.writers.plan import Plan, PlannedFile
from fsdpconv.writers.sinks.local import disk
from fsdpconv.writers.sinks.local.files import is_copy_of

STAGING = ".fsdpconv-partial"
_LITTER = (STAGING, ".DS_Store", "lost+found")


@dataclass(frozen=True)
class Destination:
    """An OUT that is a folder."""

    path: Path
    """With symlinks resolved."""
    label: str
    overwrite: bool
    open_files: OpenFiles

    @property
    def folder(self) -> Path:
        """Where the planned files go."""
        return self.path

    def entries(self) -> list[str]:
        names = os.listdir(self.path) if self.path.is_dir() else []
        return sorted(name for name in names if name not in _LITTER and not name.startswith("._"))

    def refuse_checkpoint(self, *, but_ours: bool) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise OutputError(f"OUT is {self.label}, which is a file. Did you forget OUT? Name a new folder last.")
        if self.path.is_dir() and holds_shards(self.open_files.place(self.path), but_ours=but_ours):
            raise OutputError(
                f"OUT is {self.label}, which holds a sharded checkpoint, so nothing will be written there even with "
                "--overwrite. Did you forget OUT? Name a new folder last."
            )

    def refuse_occupied(self) -> None:
        if not self.overwrite and self.entries():
            raise OutputError(
                f"{self.label} already holds files. Pass --overwrite to replace its model, or name a new folder.",
                Code.OCCUPIED,
            )

    def outgoing(self, plan: Plan) -> list[str]:
        """The files that committing removes or replaces."""
        inner = [f"{folder.name}/{name}" for folder in self._subfolders(plan) for name in sorted(os.listdir(folder))]
        names, planned = [*self.entries(), *inner], set(plan.names)
        old = [name for name in names if plan.replaces(name) and (name in plan.entry_points or name not in planned)]
        changed = [file.name for file in plan.files if not self._has_unchanged(file)]
        return [name for name in dict.fromkeys(old + changed) if os.path.lexists(self.folder / name)]

    def _subfolders(self, plan: Plan) -> list[Path]:
        folders = (self.path / name for name in plan.subfolders)
        return [folder for folder in folders if folder.is_dir() and not folder.is_symlink()]

    def _has_unchanged(self, file: PlannedFile) -> bool:
        """A small file that is there already is left alone."""
        return file.data is not None and is_copy_of(file, self.folder / file.name)

    def admit(self, plan: Plan) -> None:
        self.refuse_occupied()
        self._refuse_reading([self.folder / name for name in self.outgoing(plan)])
        for name in plan.names:
            path = self.folder / name
            is_behind_link = any((self.folder / parent).is_symlink() for parent in Path(name).parents[:-1])
            if is_behind_link or (path.is_dir() and not path.is_symlink()):
                raise OutputError(f"{path} is a folder or lies behind a link, so it is not ours to replace.")

    def _refuse_reading(self, paths: Collection[Path]) -> None:
        being_read = {(status.st_dev, status.st_ino) for status in self.open_files.local_statuses()}
        for path in paths:
            if path.exists() and (path.stat().st_dev, path.stat().st_ino) in being_read:
                raise OutputError(f"{path} is being read, so it cannot be replaced. Choose another OUT.")

    def clear(self, plan: Plan, *, durable: bool) -> None:
        """The files that make a folder load go first."""
        for name in sorted(self.outgoing(plan), key=plan.commit_order, reverse=True):
            (self.folder / name).unlink(missing_ok=True)
            if durable and name in plan.entry_points:
                disk.flush((self.folder / name).parent)
        for folder in self._subfolders(plan):
            if not os.listdir(folder):
                folder.rmdir()

    def install(self, staged: Path, plan: Plan, *, durable: bool) -> None:
        """Those files come last. Repeatable: a file that has already moved is no longer staged."""
        for file in sorted(plan.files, key=lambda file: plan.commit_order(file.name)):
            if not (staged / file.name).exists() or self._has_unchanged(file):
                continue
            if durable and file.name in plan.entry_points:
                disk.flush(self.folder)
            target = self.folder / file.name
            target.parent.mkdir(parents=True, exist_ok=True)
            os.replace(staged / file.name, target)
            if durable:
                disk.flush(target.parent)


class FileDestination(Destination):
    """An OUT that is one file."""

    @property
    def folder(self) -> Path:
        return self.path.parent

    def refuse_checkpoint(self, *, but_ours: bool) -> None:
        if self.path.is_dir():
            raise OutputError(f"OUT is {self.label}, which is a folder. Name a file last, such as model.pt.")
        is_dcp_file = self.path.name.endswith((".distcp", ".metadata"))
        if self.path.exists() and (is_dcp_file or names_a_rank(self.open_files.place(self.path))):
            raise OutputError(
                f"OUT is {self.label}, a file of a sharded checkpoint. Did you forget OUT? Name a new file last."
            )

    def refuse_occupied(self) -> None:
        if self.path.exists() and not (self.overwrite and self.path.is_file()):
            raise OutputError(
                f"{self.label} already exists. Pass --overwrite to replace it, or name a new file.", Code.OCCUPIED
            )

    def clear(self, plan: Plan, *, durable: bool) -> None:
        """One rename replaces the file, so there is never a moment without one."""
