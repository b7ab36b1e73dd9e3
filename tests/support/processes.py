"""Real silofit processes on loopback."""

import json
import socket
import subprocess
import sys
import time

from support.forking import IMPORTS, Forked

PATIENCE = 180


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


def wait_until(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.01)


def rounds_done(out):
    path = out / "history.jsonl"
    return path.read_bytes().count(b"\n") if path.exists() else 0


def history(out):
    return [json.loads(line) for line in (out / "history.jsonl").read_text().split("\n")[:-1]]


def without_approval(policy):
    policy.parent.mkdir(parents=True, exist_ok=True)
    rules = policy.read_text() if policy.exists() else ""
    if not rules.startswith("require_approval"):
        policy.write_text(f"require_approval = false\n{rules}")
    return policy


class Logged:
    """A process whose output goes to its `log`."""

    @property
    def said(self):
        return self.log.read_text()

    def ends_with(self, status):
        assert self.wait(PATIENCE) == status, self.said
        assert "Traceback" not in self.said, self.said
        return self.said

    def await_text(self, text):
        wait_until(lambda: text in self.said or self.poll() is not None, repr(text))
        assert text in self.said, self.said


class Process(Logged, subprocess.Popen):
    pass


class ForkedProcess(Logged, Forked):
    pass


class Processes:
    def __init__(self, folder):
        self.folder, self.started, self.address, self.out = folder, [], free_address(), folder / "out"

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for process in self.started:
            process.kill()
            process.wait(PATIENCE)

    def start(self, *arguments, prefix=(), **options):
        log = self.folder / f"process{len(self.started)}.log"
        arguments = list(map(str, arguments))
        with log.open("w") as file:
            if arguments[0] in IMPORTS and sys.platform == "linux" and not (prefix or options):
                process = ForkedProcess(arguments, log, self.folder)
            else:
                command = [*prefix, sys.executable, "-m", "silofit", *arguments]
                process = Process(
                    command, stdout=file, stderr=file, stdin=subprocess.DEVNULL, **{"cwd": self.folder} | options
                )
        process.log = log
        self.started.append(process)
        return process

    def provision(self, names, host="127.0.0.1", folder="kits"):
        from silofit.cli import status_of

        kits = self.folder / folder
        assert status_of(["provision", "--host", host, "--out", str(kits), *(f"--site={name}" for name in names)]) == 0
        return kits

    def server(self, *arguments, kits=None, **options):
        trust = ("--kit", kits / "server") if kits else ("--insecure",)
        return self.start("server", "--listen", self.address, "--out", self.out, *trust, *arguments, **options)

    def client(self, path, *arguments, kits=None, **options):
        """Unless a test is about approval, the site answers any job within its guards."""
        trust = ("--kit", kits / "sites" / path.stem) if kits else ("--insecure", "--name", path.stem)
        if options.pop("approving", "--study" not in arguments):
            if "--policy" not in arguments:
                arguments = (*arguments, "--policy", self.folder / "policies" / path.stem / "policy.toml")
            without_approval(self.folder / arguments[arguments.index("--policy") + 1])
        return self.start("client", path, "--server", self.address, *trust, *arguments, **options)

    def await_round(self, number):
        wait_until(lambda: rounds_done(self.out) >= number, f"round {number}")
