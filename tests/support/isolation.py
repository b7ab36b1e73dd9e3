"""Ray looks for outside addresses when it starts, so it runs only in a network namespace that has loopback alone."""

import os
import subprocess
import sys
from pathlib import Path

# The command is the first process of its own namespace, so whatever it leaves running ends with it.
ALONE = [
    "unshare",
    "--net",
    "--pid",
    "--fork",
    "--kill-child",
    "--mount-proc",
    "sh",
    "-c",
    'ip link set lo up && "$@"',
    "sh",
]
QUIET = {
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
}


def can_isolate():
    try:
        return not subprocess.run([*ALONE, "true"], capture_output=True).returncode
    except FileNotFoundError:
        return False


def run_on_loopback_alone(command, home, timeout=240):
    """Return what the command printed. Flower keeps its files in `home`."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    env |= QUIET | {"FLWR_HOME": str(home), "PATH": path}
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    done = subprocess.run([*ALONE, *map(str, command)], env=env, timeout=timeout, **streams)
    assert not done.returncode, done.stdout
    return done.stdout
