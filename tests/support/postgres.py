"""A PostgreSQL server of the tests' own, on loopback."""

import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from silofit_common import os
from support.processes import free_address


@contextmanager
def postgresql(password):
    """Yields its URI. PostgreSQL does not run as root, so root lends it to nobody."""
    found = shutil.which("initdb") or next(iter(sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))), None)
    if found is None:
        pytest.skip("PostgreSQL is not installed")
    programs, address, user = Path(found).parent, free_address(), "nobody" if os.geteuid() == 0 else None
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).joinpath("password").write_text(password)
        if user:
            shutil.chown(folder, user)

        def run(program, *arguments):
            subprocess.run(
                [programs / program, "-D", "data", *arguments],
                cwd=folder,
                user=user,
                check=True,
                stdout=subprocess.DEVNULL,
            )

        run(
            "initdb",
            "--username=site",
            "--pwfile=password",
            "--auth=scram-sha-256",
            "--no-sync",
            "--no-locale",
            "-E",
            "UTF8",
        )
        run("pg_ctl", "-w", "-l", "log", "-o", f"-h 127.0.0.1 -p {address.split(':')[1]} -k ''", "start")
        try:
            yield f"postgresql://site:{password}@{address}/postgres"
        finally:
            run("pg_ctl", "-m", "immediate", "stop")
