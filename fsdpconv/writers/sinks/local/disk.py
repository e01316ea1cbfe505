"""System calls for writing, each with a fallback for systems and mounts that lack it."""

import errno
import os
import shutil
import sys
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fsdpconv.errors import OutputError
from fsdpconv.text import size
from fsdpconv.writers.sinks.local.write_back import WriteBack

UNSUPPORTED = {errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP, errno.ENOLCK, errno.ENODEV}
_FULL = {errno.ENOSPC, errno.EFBIG, getattr(errno, "EDQUOT", errno.ENOSPC)}
_ALLOCATING = {"ext4", "xfs", "btrfs", "tmpfs", "overlay", "f2fs"}


@contextmanager
def writing(out: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        advice = "Free some disk space, or choose another OUT" if error.errno in _FULL else "Choose another OUT"
        raise OutputError(
            f"Cannot write {out}: {error.strerror or error}. The source is untouched. {advice}."
        ) from error


def require_space(out: Path, needed: int) -> None:
    try:
        usage = shutil.disk_usage(next(folder for folder in (out, *out.parents) if folder.exists()))
    except OSError:
        return
    if usage.total and usage.free < needed:  # Some FUSE mounts report no size at all.
        raise OutputError(
            f"Too little disk space for {out}: {size(needed)} is needed, and {size(usage.free)} is free. "
            "Free some, or choose another OUT."
        )


def _allocates_natively(descriptor: int) -> bool:
    """On NFS or Lustre, glibc imitates fallocate by writing to every block, which is slower than not asking."""
    device = os.fstat(descriptor).st_dev
    with suppress(OSError, IndexError), open("/proc/self/mountinfo", errors="replace") as mounts:
        for line in mounts:
            if line.split()[2] == f"{os.major(device)}:{os.minor(device)}":
                return line.partition(" - ")[2].split()[0] in _ALLOCATING
    return False


class OutputFile:
    """A new file that many threads write by position."""

    def __init__(self, path: Path, length: int, *, will_flush: bool) -> None:
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0), 0o666)
        self._length, self._seek_lock = length, threading.Lock()
        self._write_back = WriteBack(self._descriptor) if will_flush and sys.platform == "linux" else None

    def __enter__(self) -> "OutputFile":
        try:
            if self._length and hasattr(os, "posix_fallocate") and _allocates_natively(self._descriptor):
                os.posix_fallocate(self._descriptor, 0, self._length)
        except OSError as error:
            if error.errno not in UNSUPPORTED:
                os.close(self._descriptor)
                raise
        return self

    def write(self, offset: int, data: memoryview) -> None:
        start = offset
        while data:
            if hasattr(os, "pwrite"):
                count = os.pwrite(self._descriptor, data, offset)
            else:
                with self._seek_lock:
                    os.lseek(self._descriptor, offset, os.SEEK_SET)
                    count = os.write(self._descriptor, data)
            offset, data = offset + count, data[count:]
        if self._write_back:
            self._write_back.add(start, offset)

    def __exit__(self, *_: object) -> None:
        os.close(self._descriptor)


def flush(path: Path, *, evict: bool = False) -> None:
    """Make a file or folder survive power loss. With `evict`, the next read comes from the disk."""
    is_folder = path.is_dir()
    if is_folder and os.name == "nt":
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
        if sys.platform == "darwin":  # There fsync leaves data in the drive's own cache.
            import fcntl

            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
        if evict and hasattr(os, "posix_fadvise"):
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise
    finally:
        os.close(descriptor)


def flush_all(folder: Path, names: Collection[str]) -> None:
    """The named files in a folder, and then the folders that lead to them."""
    subfolders = {str(parent) for name in names for parent in Path(name).parents}
    for path in (*(folder / name for name in (*names, *subfolders)), folder.parent):
        flush(path)


def temporary_name(path: Path) -> Path:
    return path.with_name(f"{path.name}.{os.urandom(6).hex()}.tmp")


def boot_id() -> str | None:
    """Differs after a restart, when files that were never flushed may have lost their contents."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return None
