"""Seeded damage to files, in a process of its own that may take a gigabyte.

Anything but a result or a silofit error ends it with a traceback. SILOFIT_FUZZ sets the number of tries for each file.
"""

import contextlib
import io
import json
import os
import random
import resource
import shutil
import sys
import zipfile
from pathlib import Path

import silofit
from silofit.deploy.checking import describe_table
from silofit_client.gate.policy import Policy
from silofit_client.tables.reading import Source
from support.tables import make_sites
from support.wiring import Killed, Wiring, dying_after

TRIES = int(os.environ.get("SILOFIT_FUZZ", "120"))
PIECES = [b'"', b"\n", b"\r", b",", b";", b"\0", b"\xff\xff\xff\x7f", b"1e999", b"99999999", b"\xc3", b"-", b" "]


def damaged(data, chance):
    data = bytearray(data)
    for _ in range(chance.choice([1, 1, 2, 5])):
        at, piece = chance.randrange(len(data) or 1), chance.choice([*PIECES, chance.randbytes(1)])
        data[at : chance.choice([at, at + len(piece), at + len(piece), at + 30, len(data)])] = piece
    return bytes(data)


def damaged_inside(data, chance):
    """An archive's checksums would catch all other damage."""
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(out := io.BytesIO(), "w") as new:
        victim = chance.choice([name for name in old.namelist() if name.startswith("xl/") and "theme" not in name])
        for name in old.namelist():
            new.writestr(name, damaged(old.read(name), chance) if name == victim else old.read(name))
    return out.getvalue()


def outcome(work, success):
    try:
        work()
    except silofit.SilofitError:
        return "refused"
    return success


def tables(*paths):
    for path in map(Path, paths):
        whole = path.read_bytes()
        for seed in range(TRIES // (20 if path.suffix in (".sav", ".dta", ".xpt") else 1)):  # each takes a process
            spoil = damaged_inside if path.suffix == ".xlsx" and seed % 4 else damaged
            path.write_bytes(spoil(whole, random.Random(seed)))
            print(path.name, seed, file=sys.stderr)
            print(outcome(lambda path=path: describe_table(Source(path).read(), Policy()), "read"))


def read(*paths):
    for path in paths:
        try:
            Source(path).read()
        except silofit.InputError as error:
            print(error)


def altered(value, chance):
    """One part of a JSON value is lost, or replaced by something else."""
    if not isinstance(value, dict | list) or not value or chance.random() < 0.1:
        return chance.choice([None, -1, 0, 10**9, 1e300, "x", [], {}, [1.0], True])
    place = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if chance.random() < 0.15:
        del value[place]
    else:
        value[place] = altered(value[place], chance)
    return value


def checkpoints(folder):
    sites, job, first, out = (
        make_sites(2, rows=20),
        {"rounds": 5, "loss": "huber"},
        Path(folder, "a"),
        Path(folder, "b"),
    )
    silofit.fit(sites, "y", rounds=1)
    sys.modules["silofit_server.session.store"].CHECKPOINT_SECONDS = 0
    with contextlib.suppress(Killed):
        Wiring(sites, meddle=dying_after(25)).fit(out=first, **job)
    for seed in range(3 * TRIES):
        shutil.rmtree(out, ignore_errors=True)
        chance, path = (
            random.Random(seed),
            shutil.copytree(first, out) / ("checkpoint.json" if seed % 6 else "history.jsonl"),
        )
        if seed % 3:
            stored = json.loads(path.read_text())
            altered(stored[chance.choice(["survey", "training"])] if seed % 2 else stored, chance)
            path.write_text(json.dumps(stored))
        else:
            path.write_bytes(damaged(path.read_bytes(), chance))
        print(seed, file=sys.stderr)
        print(outcome(lambda: Wiring(sites).fit(out=out, resume=True, wait=0.01, **job), "finished"))


if __name__ == "__main__":
    cap = 2**30
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    globals()[sys.argv[1]](*sys.argv[2:])
