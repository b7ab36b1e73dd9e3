"""What may be done to a process that is our own command, and not a user's program."""

import atexit
import ctypes
import gc
import os
import platform
import sys
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from typing import Any

M_ARENA_MAX = -8
# Flower and SciPy import these as they load, and a run has no use for them. Together they take a tenth of a second.
UNUSED_MODULES = ("httpx", "typer", "numpy.f2py", "numpy.testing")
is_command = False


def begin_command() -> None:
    """Make the collector search for cycles less often. Most of a short command is imports, which leave few."""
    global is_command
    is_command = True
    gc.set_threshold(50_000)
    os.environ["PYDANTIC_DISABLE_PLUGINS"] = "1"  # or it searches every installed package for one
    atexit.register(gc.freeze)


def begin_imports() -> None:
    """Spare a local run two costs: the collector's search of the modules, and BLAS threads that it would not use."""
    if is_command:
        gc.disable()
        os.environ["OPENBLAS_NUM_THREADS"] = "1"
        skip_unused_imports()


def skip_unused_imports() -> None:
    """Leave each of the unused modules until somebody asks it for a name, as a user's own strategy may."""
    for name in UNUSED_MODULES if is_command else ():
        if name not in sys.modules and (spec := find_spec(name)):
            _import_on_first_use(spec)


def _import_on_first_use(spec: Any) -> None:
    """Enter the package without running it. The standard LazyLoader would run it at the next `import` statement."""
    module = sys.modules[spec.name] = module_from_spec(spec)

    def load(attribute: str) -> Any:
        del vars(module)["__getattr__"]
        module.__path__ = spec.submodule_search_locations
        spec.loader.exec_module(module)
        return getattr(module, attribute)

    vars(module)["__getattr__"] = load
    del module.__path__  # so that importing a part of it runs the whole first
    package, _, own_name = spec.name.rpartition(".")
    if package:
        setattr(import_module(package), own_name, module)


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
