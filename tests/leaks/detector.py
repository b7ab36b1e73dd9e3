"""Finds any mixture of the numbers that a server opens which depends on one person alone.

It records every sum that the sites work out, and asks the same again of many other tables. In those, everybody else has
other values, and the sites have other secrets. Then it asks once more, with other values for her. A mixture that stays
the same all through the first replays and moves in the last is a function of her values, and of nothing else.
"""

from collections import defaultdict
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from unittest import mock

import numpy as np
import pandas as pd

from silofit_client.answers import ANSWERS
from silofit_client.gate.policy import Policy
from silofit_common.errors import InputError
from silofit_common.spec.study import study_of
from silofit_server.study.folders import StudyFolder

HER = 7  # her place in the table of the first site
MEASURED = ("age", "bmi", "cost", "days", "bill")  # the columns that the replays change
MOST_OF_A_KIND = 4  # of the steps of one fit
ROUNDING = 1e-11
EXPOSED = 1e3  # times as far as the others move a mixture


def patients(count, seed):
    random = np.random.default_rng(seed)
    age = random.normal(60, 10, count)
    risk = (age - 60) / 20
    return pd.DataFrame(
        {
            "number": np.arange(count) + 1000 * seed,
            "age": age,
            "bmi": random.normal(27, 3, count),
            "hiv": np.where(np.arange(count) % 4 == 3, "yes", "no"),
            "ward": np.where(np.arange(count) % 3 == 0, "east", "west"),
            "cost": np.exp(5 + risk / 3 + random.normal(0, 0.2, count)),
            "died": 1 * (random.random(count) < 0.4 + risk / 10),
            "visits": random.negative_binomial(3, 0.5, count),
            "pain": random.integers(1, 4, count),
            "days": 20 + random.exponential(300, count),
        }
    ).assign(cause=lambda rows: rows.died * (1 + rows.number % 2))


@dataclass
class Story:
    """Studies in turn, each on tables that `export` makes from the first ones."""

    tables: dict
    steps: list  # of (analyses, export)
    person: str | None = None
    asked: dict = field(default_factory=lambda: defaultdict(dict))  # by step and request: each site's suppression
    results: list = field(default_factory=list)

    def _wiring(self, layout, tables, ledgers=False):
        policies = {
            name: Policy(person=self.person, ledger=layout.folder / f"{name}.sqlite" if ledgers else None)
            for name in tables
        }
        return layout.wiring(tables, policies=policies)

    def run(self, layout):
        for step, (analyses, export) in enumerate(self.steps):
            wiring = self._wiring(layout, export(self.tables), ledgers=True)
            listed = [{"name": f"a{step}{place}"} | each for place, each in enumerate(analyses)]
            with (
                self._recording(step),
                closing(StudyFolder(None, study_of({"analysis": listed}, "", None, {}))) as study,
                suppress(InputError),
            ):
                outcome = study.run(wiring.connected(), lambda job: None)
                self.results += outcome.results.values()
        return self

    @contextmanager
    def _recording(self, step):
        seen = defaultdict(list)

        def watched(answer):
            def recorded(site, request):
                if request.size and request.about:
                    packed = b"".join(request.pack())
                    kind = seen[type(request), request.about.selection]
                    kind += [packed] * (packed not in kind)
                    if packed in kind[:MOST_OF_A_KIND]:
                        self.asked[step, packed][site.name] = request, site.suppression
                return answer(site, request)

            return recorded

        with mock.patch.dict(ANSWERS, {kind: watched(answer) for kind, answer in ANSWERS.items()}):
            yield

    def opened(self, layout, tables):
        """Return all that the server would open, were these the first tables."""
        sites = [self._wiring(layout, export(tables)).sites for _, export in self.steps]
        totals = []
        for (step, _), answers in self.asked.items():
            totals.append(sum(sums_at(sites[step][name], *each) for name, each in answers.items()))
        return np.concatenate([np.zeros(1), *totals])

    def shows_her(self, layout):
        self.run(layout)
        return shows_her(lambda tables: self.opened(layout, tables), self.tables)


def sums_at(site, request, suppression):
    site.suppression = suppression
    with np.errstate(all="ignore"):
        sums = ANSWERS[type(request)](site, request).sums
    return np.concatenate([np.ravel(sums[name]) for name in request.sums()], dtype=float)


def changed(tables, random, only_her):
    """Give other values to her, or to everybody else. A person's rows share their label in the index."""
    found = {}
    for place, (name, table) in enumerate(tables.items()):
        is_her = (table.index == HER) & (place == 0)
        found[name] = table = table.copy()
        for column in (each for each in table if each in MEASURED or each == "y"):
            factors = np.exp(random.normal(0, 0.1, len(table))) if not only_her else 1.1
            table[column] = table[column] * np.where(is_her == only_her, factors, 1.0)
    return found


def shows_her(opened, tables):
    """Return whether some mixture of `opened(tables)` depends on her alone. It leaves out whole numbers."""
    random = np.random.default_rng(0)
    first = opened(tables)
    replays = [opened(changed(tables, random, only_her=False)) for _ in range(2)]
    hers = opened(changed(tables, random, only_her=True))
    kept = (np.array([first, hers, *replays]) % 1).any(axis=0)
    sizes = np.abs([first, hers, *replays]).max(axis=0)[kept]
    if not kept.any():
        return False
    while True:  # until further replays move the numbers in no new direction
        replays += [opened(changed(tables, random, only_her=False)) for _ in range(8)]
        moves = (np.array(replays) - first)[:, kept] / sizes
        if np.linalg.matrix_rank(moves, ROUNDING) <= len(moves) - 6:
            break
    _, spreads, directions = np.linalg.svd(moves)
    spreads = np.maximum(np.pad(spreads, (0, len(directions) - len(spreads))), ROUNDING)
    return bool((np.abs(directions @ ((hers - first)[kept] / sizes)) > EXPOSED * spreads).any())
