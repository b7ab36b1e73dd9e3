"""A real HTTP proxy and a real nginx."""

import shutil
import subprocess
from pathlib import Path

import pytest

from support.processes import wait_until

PASSWORD = "s3cret-word"
STREAM_MODULE = Path("/usr/lib/nginx/modules/ngx_stream_module.so")


def start_tinyproxy(processes, address, prefix=(), more=""):
    if not shutil.which("tinyproxy"):
        pytest.skip("tinyproxy is not installed")
    host, port = address.split(":")
    config, log = (processes.folder / f"tinyproxy-{port}.{ending}" for ending in ("conf", "log"))
    config.write_text(f'Listen {host}\nPort {port}\nBasicAuth ward {PASSWORD}\nLogFile "{log}"\n{more}\n')
    processes.started.append(subprocess.Popen([*prefix, "tinyproxy", "-d", "-c", config]))
    wait_until(lambda: log.exists() and "Accepting" in log.read_text(), "tinyproxy")


def start_nginx(processes, block, prefix=()):
    if not (shutil.which("nginx") and STREAM_MODULE.exists()):
        pytest.skip("nginx and its stream module are not installed")
    config, pid = processes.folder / "nginx.conf", processes.folder / "nginx.pid"
    config.write_text(f"load_module {STREAM_MODULE}; daemon off; master_process off; pid {pid}; events {{}}\n{block}")
    processes.started.append(subprocess.Popen([*prefix, "nginx", "-e", "stderr", "-c", config]))
    wait_until(pid.exists, "nginx")
