"""What may be done to a process that is our own command, and not a user's program."""

import atexit
import ctypes
import gc
import os
import platform
import sys

M_ARENA_MAX = -8
is_command = False


def begin_command() -> None:
    """Make the collector search for cycles less often. Most of a short command is imports, which leave few."""
    global is_command
    is_command = True
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)


def begin_imports() -> None:
    """Spare a local run two costs: the collector's search of the modules, and BLAS threads that it would not use."""
    if is_command:
        gc.disable()
        os.environ["OPENBLAS_NUM_THREADS"] = "1"


def end_imports() -> None:
    if is_command:
        gc.freeze()
        gc.enable()


def share_one_heap() -> None:
    """With a heap for each thread, as glibc would have it, a standing server grows for dozens of studies."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(M_ARENA_MAX, 1)


class _NoPandas:
    def find_spec(self, name: str, *_: object) -> None:
        if name == "pandas":
            raise ImportError(name)


def settle_arrow() -> None:
    """Keep Arrow from importing pandas on first use. Files have no use for it, and it takes a third of a second."""
    if not is_command:
        return
    import pyarrow

    sys.meta_path.insert(0, _NoPandas())
    pyarrow.scalar("")
    del sys.meta_path[0]
