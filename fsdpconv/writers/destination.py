"""What may be done to OUT, and the order that keeps it from ever being a mix of two models."""

import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from fsdpconv.errors import OutputError
from fsdpconv.model.side_files import CONFIG, is_side_file
from fsdpconv.readers.finding.search import holds_shards
from fsdpconv.storage.open_files import OpenFiles
from fsdpconv.writers import disk
from fsdpconv.writers.plan import ADAPTER, ADAPTER_CONFIG, INDEX, SINGLE, Plan, is_weight_file

STAGING = ".fsdpconv-partial"
_ENTRY_POINTS = (SINGLE, ADAPTER, INDEX, ADAPTER_CONFIG)


def refuse_reading(paths: Collection[Path], open_files: OpenFiles) -> None:
    """Refuse to replace a file that is being read."""
    being_read = {(status.st_dev, status.st_ino) for status in open_files.local_statuses()}
    for path in paths:
        if path.exists() and ((status := path.stat()).st_dev, status.st_ino) in being_read:
            raise OutputError(f"{path} is being read, so it cannot be replaced. Choose another OUT.")


def _same_contents(path: Path, data: bytes) -> bool:
    return path.is_file() and path.stat().st_size == len(data) and path.read_bytes() == data


@dataclass
class Destination:
    path: Path
    """With symlinks resolved."""
    label: str
    overwrite: bool
    open_files: OpenFiles
    spared: tuple[str, ...] = ()
    """Files of a weight set that belong to the source."""

    def entries(self) -> list[str]:
        names = os.listdir(self.path) if self.path.is_dir() else []
        return sorted(
            name for name in names if name not in (STAGING, ".DS_Store", "lost+found") and not name.startswith("._")
        )

    def refuse_checkpoint(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise OutputError(f"OUT is {self.label}, which is a file. Did you forget OUT? Name a new folder last.")
        if self.path.is_dir() and holds_shards(self.open_files.place(self.path)):
            raise OutputError(
                f"OUT is {self.label}, which holds a sharded checkpoint, so nothing will be written there even with "
                "--overwrite. Did you forget OUT? Name a new folder last."
            )

    def refuse_occupied(self) -> None:
        if not self.overwrite and self.entries():
            raise OutputError(
                f"{self.label} already holds files. Pass --overwrite to replace its model, or name a new folder."
            )

    def doomed(self, plan: Plan) -> list[Path]:
        """The files that committing removes or replaces."""
        old = [name for name in self.entries() if is_weight_file(name) and name not in self.spared]
        changed = [name for name, data in plan.small_files.items() if not _same_contents(self.path / name, data)]
        return [self.path / name for name in dict.fromkeys(old + changed) if os.path.lexists(self.path / name)]

    def admit(self, plan: Plan) -> None:
        self.refuse_occupied()
        doomed = self.doomed(plan)
        refuse_reading(doomed, self.open_files)
        for name in plan.names:
            path = self.path / name
            if (path.is_dir() and not path.is_symlink()) or (path.parent != self.path and path.parent.is_symlink()):
                raise OutputError(f"{path} is a folder or lies behind a link, so it is not ours to replace.")

    def leftovers(self, plan: Plan) -> list[str]:
        """Side files of an older model that stay."""
        return [name for name in self.entries() if is_side_file(name) and name not in plan.small_files]

    def _rank(self, name: str) -> int:
        """The files that make a folder load come in last, and go first."""
        if name == CONFIG and any(entry.startswith("pytorch_model") for entry in self.entries()):
            return len(_ENTRY_POINTS)  # The new config would load the old .bin files.
        return _ENTRY_POINTS.index(name) if name in _ENTRY_POINTS else -1

    def clear(self, plan: Plan, *, durable: bool) -> None:
        for path in sorted(self.doomed(plan), key=lambda path: self._rank(path.name), reverse=True):
            path.unlink(missing_ok=True)
            if durable and self._rank(path.name) >= 0:
                disk.flush(self.path)

    def install(self, staged: Path, plan: Plan, *, durable: bool) -> None:
        """Repeatable: a file that has already moved is no longer staged."""
        for name in sorted(plan.names, key=self._rank):
            target = self.path / name
            if (staged / name).exists() and not (
                name in plan.small_files and _same_contents(target, plan.small_files[name])
            ):
                if durable and self._rank(name) >= 0:
                    disk.flush(self.path)
                target.parent.mkdir(exist_ok=True)
                os.replace(staged / name, target)
                if durable:
                    disk.flush(target.parent)
