"""Fills the volumes of the compose files, so that each service sees only its own kit and shard.

Usage: prepare.py VOLUMES SHARDS JOB OUT UID:GID
"""

import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

import tomli_w

from silofit.demo import write_islands
from silofit.deploy.provisioning import Provisioner, kit_name
from silofit_client.tables.options import catalogue_beside
from silofit_client.tables.reading import READERS, Source
from silofit_common.errors import InputError, SilofitError
from silofit_common.spec.job import make_job

HOSTS = ["server", "superlink", "localhost", "127.0.0.1"]
NOT_TABLES = ("readme.md", "policy.toml")
DEMO_MARK = "demo"


def emptied(volume: Path) -> Path:
    """A site's ledger and audit log stay, since they must remember every earlier run. Those of the demo go."""
    held_the_demo = (volume / DEMO_MARK).exists()
    for path in volume.iterdir():
        if path.is_dir():
            shutil.rmtree(path)
        elif held_the_demo or not path.name.startswith(("ledger.sqlite", "audit.jsonl")):
            path.unlink()
    return volume


def prepare(volumes: Path, shards: Path, job: Path, scratch: Path) -> None:
    make_job(job)
    tables = sorted(path for path in shards.iterdir() if path.name.lower() not in NOT_TABLES and path.name[0] != ".")
    known = [path for path in tables if path.suffix.lower() in READERS and path.suffix.lower() != ".txt"]
    if tables and not known:
        raise InputError(f"{tables[0].name} is not a kind of table that silofit reads. Save it as CSV or Parquet.")
    tables = known or [source.data for source in write_islands(scratch).values()]
    homes = sorted(volumes.glob("site*"))
    if len(tables) != len(homes):
        raise InputError(f"There are {len(tables)} tables for {len(homes)} site services. Give each site one table.")
    kits = Provisioner(volumes / "authority", 365, create=True)
    kits.server(HOSTS, renew=True)
    shutil.copytree(kits.root / "server", emptied(volumes / "server") / "kit")
    shutil.copy(job, volumes / "server" / "job.toml")
    shutil.copy(kits.root / "server" / "ca.pem", emptied(volumes / "operator"))
    for home, table in zip(homes, tables, strict=True):
        name = kit_name(str(Source(table).stem))
        kits.renew(name) if name in kits.members() else kits.add(name)
        shutil.copytree(kits.root / "sites" / name, emptied(home) / "kit")
        if not known:
            (home / DEMO_MARK).touch()
        shutil.copy(home / "kit" / "supernode.pub", volumes / "operator" / f"{home.name}.pub")
        copy = home / f"table{''.join(table.suffixes[-2:]) if table.suffix.lower() == '.gz' else table.suffix}"
        shutil.copy(table, copy)
        copy.chmod(0o600)
        if catalogue := catalogue_beside(table):
            shutil.copyfile(catalogue, home / "formats.sas7bcat")
        shutil.copy(job, home / "job.toml")  # whoever starts these services holds every table, and approves the job
        policy = shards / "policy.toml"
        (home / "policy.toml").write_bytes(policy.read_bytes() if policy.exists() else b"")
        (home / "node.toml").write_text(
            tomli_w.dumps({"data": copy.name, "kit": "kit", "policy": "policy.toml", "study": "job.toml"})
        )
        print(f"{home.name} is '{name}'.")


def main(volumes: Path, shards: Path, job: Path, out: Path, owner: str) -> None:
    if not re.fullmatch(r"\d+:\d+", owner):
        raise InputError(f"SILOFIT_USER is a user's and a group's number, such as 1000:1000, not '{owner}'.")
    with tempfile.TemporaryDirectory() as scratch:
        prepare(volumes, shards, job, Path(scratch))
    if os.geteuid() == 0:  # Docker makes volumes for root, and the services are not root
        user, group = map(int, owner.split(":"))
        for path in (out, *(path for path in volumes.rglob("*") if "authority" not in path.parts)):
            os.chown(path, user, group)


if __name__ == "__main__":
    try:
        main(*map(Path, sys.argv[1:5]), sys.argv[5])
    except SilofitError as error:
        sys.exit(f"error: {error}")
