"""A private temporary folder with throwaway kits, and the processes that use it. All of it goes when the run ends."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any

import tomli_w

from silofit_client.gate.policy import Policy
from silofit_client.tables.reading import Source

HOST = "127.0.0.1"
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


class Sandbox(ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="silofit-")))

    def write_toml(self, name: Path | str, keys: Mapping[str, Any]) -> str:
        """Write the keys to a file in the folder, and return its path."""
        (self.folder / name).write_text(tomli_w.dumps(keys), encoding="utf-8")
        return str(self.folder / name)

    def start(
        self, command: Sequence[str], env: Mapping[str, str] | None = None, **streams: Any
    ) -> "subprocess.Popen[bytes]":
        """Start the command in a process group of its own, which is ended with the sandbox."""
        process = subprocess.Popen(
            command, env={**os.environ, **ONE_THREAD, **(env or {})}, start_new_session=True, **streams
        )
        if process.stdin:
            self.callback(_close, process.stdin)
        self.callback(_end, process.pid, process.wait)
        return process

    def fork(self, work: Callable[[IO[bytes]], None]) -> IO[bytes]:
        """Start the work likewise in a copy of this process, with its imports. Returns a pipe that the work reads."""
        reading, writing = os.pipe()

        def begin() -> None:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)  # the command's own handler would print a traceback here
            os.close(writing)
            os.environ.update(ONE_THREAD)
            work(open(reading, "rb"))  # noqa: SIM115

        (process := multiprocessing.get_context("fork").Process(target=begin)).start()
        assert process.pid is not None
        os.setpgid(process.pid, process.pid)
        os.close(reading)
        self.callback(_close, pipe := open(writing, "wb"))  # noqa: SIM115
        self.callback(_end, process.pid, process.join)
        return pipe

    def prepare(self, sources: Mapping[str, Source], policy: Policy, rule: str | None = None) -> list[dict[str, Any]]:
        """Write the kits, and return the fields of each site's `SiteSettings`."""
        from silofit.deploy.authority import Authority, host_name, new_key, new_site_key

        authority = Authority(self.folder)
        authority.issue(
            self.folder / "server", "server", new_key(self.folder / "server").public_key(), 30, [host_name(HOST)]
        )
        rules = self.write_toml("policy.toml", policy.model_dump(mode="json", exclude_none=True))
        settings = []
        for number, (name, source) in enumerate(sources.items()):
            kit = self.folder / "sites" / str(number)
            authority.issue(kit, name, new_site_key(kit).public_key(), 30)
            source = source.on_disk(kit)
            own = {"data": source.path, "reading": asdict(source.options), "kit": kit}
            shared = {"policy": rules, "log": self.folder / "complaints", "is_simulated": True, "local": rule}
            settings.append(own | shared)
        return settings

    def complaints(self) -> list[str]:
        path = self.folder / "complaints"
        return sorted(path.read_text(encoding="utf-8").splitlines()) if path.exists() else []


def _end(pid: int, wait: Callable[[float | None], object]) -> None:
    for force, patience in ((False, 5.0), (True, None)):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if sys.platform == "win32":  # it has no process groups to signal
                subprocess.run(["taskkill", "/F", "/T", "/PID", str(pid)], capture_output=True)
            else:
                os.killpg(pid, signal.SIGKILL if force else signal.SIGTERM)
        with contextlib.suppress(subprocess.TimeoutExpired):
            wait(patience)


def _close(pipe: IO[bytes]) -> None:
    with contextlib.suppress(BrokenPipeError):
        pipe.close()
