"""A seeded story of a consortium's months. SILOFIT_STEPS=300 gives the full one, and SILOFIT_SEED another."""

import os
import time
from collections import Counter

import numpy as np
import pandas as pd
import pytest

import silofit
from silofit.cli import status_of
from silofit.deploy.studies import Studies
from silofit_client.settings import SiteSettings
from support.consortium import Consortium, study_of
from support.processes import wait_until

STEPS = int(os.environ.get("SILOFIT_STEPS", "40"))
SEED = int(os.environ.get("SILOFIT_SEED", "0"))
FORMULAS = ("y ~ age", "y ~ dose", "y ~ age + dose", "y ~ age + ward")
CHANCES = {"submit": 3, "amend": 2, "approve": 10, "deny": 0.5, "withdraw": 0.5, "export": 1, "kill": 1, "fault": 1}


class Story:
    def __init__(self, consortium):
        self.consortium = consortium
        self.random = np.random.default_rng(SEED)
        consortium.provision("--analyst", "registry")
        self.running = consortium.start()
        self.texts = {}  # by analyst and title
        self.tables = {}  # by the mark of their export
        for name in consortium.files:
            self._keep_table(name)

    def one_of(self, choices):
        choices = list(choices)
        return choices[self.random.integers(len(choices))]

    def _keep_table(self, name):
        path = self.consortium.files[name]
        site = SiteSettings(data=path, kit=self.consortium.kit(name)).open().site
        self.tables[site.export().export] = pd.read_csv(path)

    def _send(self, analyst, title):
        path = self.consortium.written(self.texts[analyst, title])
        silofit.submit(path, self.consortium.kits / "analysts" / analyst, wait=False)

    def _new_text(self, title):
        return study_of(title, *self.random.choice(FORMULAS, self.random.integers(1, 3), replace=False))

    def submit(self):
        key = self.one_of(("statistics", "registry")), f"Paper {self.random.integers(STEPS // 15 + 1)}"
        self.texts.setdefault(key, self._new_text(key[1]))
        self._send(*key)

    def amend(self):
        if self.texts:
            key = self.one_of(self.texts)
            self.texts[key] = self._new_text(key[1])
            self._send(*key)

    def _decide(self, name, decision, most=None):
        kit = self.consortium.kit(name)
        for record in [each for each in Studies(kit).all() if each.state == "waiting"][:most]:
            status_of(["approve", record.id, "--kit", str(kit), *decision])

    def approve(self):
        self._decide(self.one_of(self.consortium.files), ["--yes"])

    def deny(self):
        self._decide(self.one_of(self.consortium.files), ["--deny", "Not covered"], 1)

    def _open_studies(self):
        return [each for each in silofit.status(self.consortium.analyst)["studies"] if not each["ended"]]

    def withdraw(self):
        for study in self._open_studies()[:1]:
            kit = self.one_of([self.consortium.kits / "server", self.consortium.kits / "analysts" / study["analyst"]])
            status_of(["withdraw", study["id"], "--kit", str(kit)])

    def export(self):
        name = self.one_of(self.consortium.files)
        self.consortium.export_anew(name, int(self.random.integers(10**6)))
        self._keep_table(name)

    def kill(self):
        name = self.one_of(self.running)
        self.running[name].kill()
        self.running[name].wait()
        self.running[name] = self.consortium.server() if name == "server" else self.consortium.site(name)

    def fault(self):
        path = self.consortium.files[self.one_of(self.consortium.files)]
        away = path.rename(path.with_suffix(".away"))
        time.sleep(self.random.uniform(0.2, 1.5))
        away.rename(path)

    def settle(self):
        for name in self.consortium.files:
            self._decide(name, ["--yes"])
        return not self._open_studies()


@pytest.mark.thorough
def test_every_study_ends_as_its_messages_say_and_every_result_is_that_of_its_export(processes, files):
    story = Story(Consortium(processes, files[:3]))
    shares = np.array(list(CHANCES.values())) / sum(CHANCES.values())
    for step in story.random.choice(list(CHANCES), STEPS, p=shares):
        getattr(story, step)()
        time.sleep(story.random.uniform(0, 0.6))
    wait_until(story.settle, "every study to end")

    tally = Counter()
    for study in silofit.status(story.consortium.analyst)["studies"]:
        tally[study["state"]] += 1
        words = {"finished": "", "denied": "Not covered", "withdrawn": "withdrew it", "failed": "refused, by"}
        assert words[study["state"]] in study["message"], study
        for path in (processes.out / study["id"]).glob("*/model.json") if study["state"] == "finished" else ():
            found = silofit.load(path)
            tables = {name: story.tables[each.mark] for name, each in found.provenance.exports.items()}
            direct = silofit.fit(tables, formula=found.job["formula"])
            tally["blurred" if found.blurred else "exact"] += 1
            assert found.rows == direct.rows
            for term, value in direct.coefficients.items():
                tolerance = direct.standard_errors[term] if found.blurred else 1e-9
                assert found.coefficients[term] == pytest.approx(value, abs=tolerance)
    print(dict(tally))
    assert tally["finished"] and all(each.poll() is None for each in story.running.values())
    assert not any("Traceback" in each.said for each in processes.started)
    assert all(status_of(["audit", "--kit", str(story.consortium.kit(name))]) == 0 for name in story.consortium.files)
