"""Judges as many seeds as asked, and goes on after a failure. `make fuzz` runs it."""

import argparse
import sys
from collections import Counter
from contextlib import closing

from generated.changes import draw_change
from generated.oracle import Oracle, why_r_cannot_run
from generated.studies import draw_study
from generated.verdicts import (
    AGREED,
    REFUSED,
    TRACEBACK,
    UNCHECKED,
    WRONG,
    Verdict,
    after_a_change,
    against_r,
    outcome_of,
)


class Tally:
    def __init__(self, title: str) -> None:
        self.title = title
        self.kinds = Counter(dict.fromkeys((AGREED, REFUSED, UNCHECKED, WRONG, TRACEBACK), 0))
        self.reasons = Counter()
        self.failed_seeds = []

    def add(self, verdict: Verdict, what: str) -> None:
        self.kinds[verdict.kind] += 1
        if verdict.kind in (REFUSED, UNCHECKED):
            self.reasons[f"{verdict.kind}, {verdict.detail}"] += 1
        if verdict.is_failure:
            self.failed_seeds.append(verdict.draw.seed)
            print(f"[{what}] {verdict}\n", flush=True)

    def __str__(self) -> str:
        lines = [f"{self.title}: " + ", ".join(f"{count} {kind}" for kind, count in self.kinds.items())]
        lines += [f"{count:6} {reason}" for reason, count in self.reasons.most_common()]
        return "\n".join([*lines, f"  Seeds that failed: {' '.join(map(str, self.failed_seeds)) or 'none'}"])


def fuzz(seeds: range) -> tuple[Tally, Tally]:
    with_r, with_changes = Tally("Against R"), Tally("After a change")
    with closing(Oracle()) as oracle:
        for seed in seeds:
            draw = draw_study(seed)
            outcome = outcome_of(draw)
            with_r.add(against_r(draw, outcome, oracle), "against R")
            change, changed = draw_change(draw)
            with_changes.add(after_a_change(draw, outcome, changed), change.__name__)
    return with_r, with_changes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0, help="the first of the seeds")
    arguments = parser.parse_args()
    if reason := why_r_cannot_run():
        parser.error(reason)
    tallies = fuzz(range(arguments.seed, arguments.seed + arguments.draws))
    print(*tallies, sep="\n\n")
    return int(any(each.failed_seeds for each in tallies))


if __name__ == "__main__":
    sys.exit(main())
