"""A standing server, its sites and an analyst, as real processes."""

import itertools

import numpy as np
import pandas as pd

import silofit
from silofit.cli import status_of
from support.processes import wait_until, without_approval


def study_of(title, *formulas):
    tables = (f'[[analysis]]\nname = "m{place}"\nformula = "{text}"\n' for place, text in enumerate(formulas))
    return f'title = "{title}"\nanalyst = "Somebody else"\n' + "".join(tables)


class Consortium:
    def __init__(self, processes, files, address=None):
        self.processes, self.files = processes, {path.stem: path for path in files}
        self.kits, self._numbers = processes.folder / "kits", itertools.count()
        self.analyst = self.kits / "analysts" / "statistics"
        host, port = (address or processes.address).split(":")
        self.provision("--host", host, "--port", port, "--analyst", "statistics", *(f"--site={n}" for n in self.files))

    def provision(self, *arguments):
        assert status_of(["provision", "--out", str(self.kits), *arguments]) == 0

    def server(self, **options):
        server = self.processes.server("--keep-serving", kits=self.kits, **options)
        server.await_text("Listening")
        return server

    def site(self, name, *arguments, approving=True, **options):
        kit = self.kits / "sites" / name
        if not approving:
            without_approval(kit / "policy.toml")
        return self.processes.start("client", self.files[name], "--kit", kit, "--keep-serving", *arguments, **options)

    def written(self, text):
        (path := self.processes.folder / f"study{next(self._numbers)}.toml").write_text(text)
        return path

    def submit(self, study, *arguments, out="results", **options):
        path = self.written(study) if isinstance(study, str) else study
        return self.processes.start("submit", path, "--kit", self.analyst, "--out", out, *arguments, **options)

    def send(self, text, **options):
        return silofit.submit(self.written(text), self.analyst, wait=False, **options)["id"]

    def decide(self, study, names=None, decision=("--yes",)):
        for name in names or self.files:
            kit = self.kits / "sites" / name
            wait_until((kit / "studies" / f"{study}.json").exists, f"the study to reach {name}")
            assert status_of(["approve", study, "--kit", str(kit), *decision]) == 0

    def status(self, study):
        return next(each for each in silofit.status(self.analyst)["studies"] if each["id"] == study)

    def kit(self, name):
        return self.kits / "sites" / name

    def start(self, approving=True, **options):
        """Start the server and every site, and return them by name."""
        running = {"server": self.server(**options)}
        running |= {name: self.site(name, approving=approving) for name in self.files}
        for name in self.files:
            running[name].await_text("Joined")
        return running

    def export_anew(self, name, seed=0):
        """Replace the site's table by one with twenty more rows."""
        path = self.files[name]
        rows = pd.read_csv(path)
        more = rows.sample(20, random_state=seed)
        numbers = more.select_dtypes("float").columns
        more[numbers] += np.random.default_rng(seed).normal(0, 0.3, (20, len(numbers)))
        pd.concat([rows, more]).to_csv(path.with_suffix(".new"), index=False)
        path.with_suffix(".new").replace(path)

    def await_reason(self, study, site, words):
        wait_until(lambda: words in self.status(study)["reasons"].get(site, ""), f"{site} to say {words!r}")

    def await_state(self, study, **wanted):
        wait_until(lambda: wanted.items() <= self.status(study).items(), f"{study} to be {wanted}")
        return self.status(study)
