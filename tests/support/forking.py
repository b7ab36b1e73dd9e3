"""Starts a `client` or a `server` as a fork of a process that has made its imports, which are most of its time.

Each is still a process of its own, with only its own side's code. The tests of the docs, the wheel and the namespaces
start theirs from nothing.
"""

import gc
import json
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path

IMPORTS = {
    "client": ("silofit.deploy.custodian", "silofit_client.runtime.serving", "silofit_client.tables.delimited"),
    "server": ("silofit_server.study.folders", "silofit_server.report.files", "scipy.special", "matplotlib.figure"),
}
_one_at_a_time = threading.Lock()


@cache
def _parent_of(command):
    """It ends when the tests do, since its pipe then closes."""
    return subprocess.Popen([sys.executable, "-P", __file__, command], stdin=subprocess.PIPE, stdout=subprocess.PIPE)


class Forked:
    """What the tests use of a Popen."""

    def __init__(self, arguments, log, cwd):
        self._status = log.with_suffix(".status")
        self._status.unlink(missing_ok=True)
        order = [arguments, str(log), str(self._status), str(cwd), dict(os.environ)]
        with _one_at_a_time:
            parent = _parent_of(arguments[0])
            parent.stdin.write(json.dumps(order).encode() + b"\n")
            parent.stdin.flush()
            self.pid = int(parent.stdout.readline())

    def poll(self):
        return int(self._status.read_text()) if self._status.exists() else None

    def wait(self, timeout=600):
        deadline = time.monotonic() + timeout
        while self.poll() is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired("silofit", timeout)
            time.sleep(0.01)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _await_an_order():
    """Return only in a fork, with its order."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for line in sys.stdin:
        if not os.fork():
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return json.loads(line)
    sys.exit()


def _fork_and_record_the_status(path):
    """Return only in the fork. The tests are not its parent, so they read its exit status from the file."""
    if pid := os.fork():
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # on Ctrl-C the tests still wait for the status
        print(pid, flush=True)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        (draft := path.with_suffix(".draft")).write_text(str(status))
        draft.replace(path)
        os._exit(0)


def _serve(command):
    for name in ("silofit.cli", *IMPORTS[command]):
        import_module(name)
    gc.freeze()
    arguments, log, status, cwd, environment = _await_an_order()
    _fork_and_record_the_status(Path(status))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(os.open(log, os.O_WRONLY), 1)
    os.dup2(1, 2)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv[1:] = arguments
    import_module("silofit.cli").main()


if __name__ == "__main__":
    _serve(sys.argv[1])
