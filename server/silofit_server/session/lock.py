"""One run at a time in an output folder."""

from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from silofit_common.errors import InputError

LOCK_FILE = ".lock"


class FolderLock:
    def __init__(self, folder: Path | None) -> None:
        self._lock: FileLock | None = None
        if folder is not None:
            self._take(folder)

    def _take(self, folder: Path) -> None:
        """The system lets go of the lock when its process ends, so a crash leaves no stale one."""
        if folder.exists() and not folder.is_dir():
            raise InputError(f"--out {folder} is a file, not a folder.")
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._lock = FileLock(folder / LOCK_FILE, blocking=False, thread_local=False)
            self._lock.acquire()
        except Timeout:
            raise InputError(
                f"{folder} is locked: another run is using it. Wait for that, or choose another --out."
            ) from None
        except OSError as error:
            raise InputError(f"Cannot write in {folder}: {error.strerror}.") from None

    def close(self) -> None:
        if self._lock is not None and self._lock.is_locked:
            with suppress(OSError):
                Path(self._lock.lock_file).unlink()
            self._lock.release()
