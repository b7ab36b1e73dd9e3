"""Table 1 and ten logistic models beside one, under the standard policy, with 100 ms added to each round trip"""

import asyncio
import json
import tempfile
import threading
import time
from itertools import combinations
from pathlib import Path

import numpy as np
import tomli_w

from benchmarks.federations import running
from benchmarks.measure import SILOFIT, command, table
from support.processes import free_address

ONE_WAY_SECONDS = 0.05


async def carry(reader, writer):
    loop = asyncio.get_running_loop()
    while data := await reader.read(2**16):
        loop.call_later(ONE_WAY_SECONDS, writer.write, data)
    loop.call_later(2 * ONE_WAY_SECONDS, writer.close)


def delayed(address):
    """Another address, whose bytes reach this one late."""

    async def relay(reader, writer):
        try:
            far_reader, far_writer = await asyncio.open_connection(*address.split(":"))
            await asyncio.gather(carry(reader, far_writer), carry(far_reader, writer))
        except OSError:
            writer.close()

    async def serve():
        await (await asyncio.start_server(relay, *near.split(":"))).serve_forever()

    near = free_address()
    threading.Thread(target=asyncio.run, args=(serve(),), daemon=True).start()
    return near


def timed(folder, paths, analyses):
    """The round trips, and the seconds of the server's whole command."""
    own = Path(tempfile.mkdtemp(dir=folder))
    (study := own / "study.toml").write_text(tomli_w.dumps({"analysis": analyses}))
    command(*SILOFIT, "provision", "--host", "127.0.0.1", *(f"--site={path.stem}" for path in paths), "--out", own)()
    near = delayed(address := free_address())
    trust = [("--kit", own / "sites" / path.stem, "--study", study) for path in paths]
    with running([*SILOFIT, "client", path, "--server", near, *each] for path, each in zip(paths, trust, strict=True)):
        time.sleep(8)
        start = time.perf_counter()
        job = "--config", study, "--sites", 4, "--out", own / "out"
        command(*SILOFIT, "server", "--listen", address, "--kit", own / "server", *job)()
        seconds = time.perf_counter() - start
    return json.loads((own / "out" / "study.json").read_text())["exchanges"], seconds


def main():
    with tempfile.TemporaryDirectory() as name:
        folder, random = Path(name), np.random.default_rng(0)
        paths = [folder / f"site{number}.csv" for number in range(4)]
        for number, path in enumerate(paths):
            rows = table(2000, 5, number)
            rows.assign(y=1 * (rows.y / 2 > random.logistic(size=len(rows)))).to_csv(path, index=False)
        models = [
            {"name": f"model {number}", "formula": f"y ~ {' + '.join(terms)}", "family": "binomial"}
            for number, terms in enumerate(combinations([f"x{n}" for n in range(5)], 3))
        ]
        table_one = {"name": "table1", "describe": [f"x{n}" for n in range(5)], "by": "y"}
        (one, alone), (all_, together) = (timed(folder, paths, each) for each in (models[:1], [table_one, *models]))
        verdict = "met" if all_ <= 2 * one else "MISSED"
        print(f"  the study: {all_} exchanges; one model: {one}; {all_ / one:.2f}× (target 2×: {verdict})")
        print(f"  the study: {together:.1f} s; one model: {alone:.1f} s")
