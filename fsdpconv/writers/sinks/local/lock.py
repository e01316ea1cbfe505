"""A lock between processes that dies with its holder."""

import os
from contextlib import suppress
from pathlib import Path

from fsdpconv.writers.sinks.local.disk import UNSUPPORTED


def _host() -> str:
    import socket

    return socket.gethostname()


class Lock:
    """flock where the file system has it, and else a file that names its holder."""

    def __init__(self, path: Path) -> None:
        self._path, self._note = path, path.with_suffix(".holder")
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        self._holds_note = False

    def acquire(self, *, shared: bool = False) -> bool:
        """Never waits. Raises FileNotFoundError if the last holder has removed the lock."""
        try:
            import fcntl

            fcntl.flock(self._descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except (ImportError, OSError) as error:
            if isinstance(error, OSError) and error.errno not in UNSUPPORTED:
                raise
            return not self._holder_lives() if shared else self._leave_note()
        if not os.path.samestat(os.fstat(self._descriptor), os.stat(self._path)):
            raise FileNotFoundError(self._path)
        return True

    def _leave_note(self) -> bool:
        if self._note.exists() and not self._holder_lives():
            self._note.unlink(missing_ok=True)
        try:
            with open(self._note, "x") as note:
                note.write(f"{os.getpid()} {_host()}")
        except FileExistsError:
            return False
        self._holds_note = True
        return True

    def _holder_lives(self) -> bool:
        """A holder on another machine, or one that cannot be asked, counts as alive."""
        try:
            process, _, host = self._note.read_text().partition(" ")
            if host == _host() and os.name == "posix":
                os.kill(int(process), 0)
        except (FileNotFoundError, ProcessLookupError):
            return False
        except (PermissionError, ValueError):
            pass
        return True

    def close(self, *, remove: bool = False) -> None:
        for path, is_ours in ((self._note, self._holds_note), (self._path, remove)):
            if is_ours:
                with suppress(OSError):
                    path.unlink()
        os.close(self._descriptor)
        if remove and os.name == "nt":  # An open file cannot be removed there.
            with suppress(OSError):
                self._path.unlink()
