"""Whether the groups of some curves differ. Every test compares them within sites."""

from typing import NamedTuple

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.design.plan import Plan
from silofit_common.results.estimates import JointTest
from silofit_common.statistics.curves import LogRank
from silofit_server.federation.totals import Ask


class TestsOfGroups(NamedTuple):
    """Each has a test for each cause."""

    log_rank: dict[str, JointTest] = {}
    fine_gray: dict[str, JointTest] = {}
    why_no_log_rank: str | None = None


def tests_of_groups(ask: Ask, plan: Plan, is_by_site: bool) -> TestsOfGroups:
    request = LogRank(plan=plan)
    if len(request.groups) < 2:
        return TestsOfGroups()
    if is_by_site:
        why = "it compares groups within sites, and nearly everybody at a site is in the same group"
        return TestsOfGroups(why_no_log_rank=why)
    sums = ask(request).sums

    def tests(excess: Floats, variance: Floats) -> dict[str, JointTest]:
        each = zip(request.causes, sums["withheld"], map(_test_of, excess, variance), strict=False)
        return {cause: test for cause, is_withheld, test in each if test and not is_withheld}

    log_rank = tests(sums["excess"], sums["variance"])
    why_none = "there are too few events to compare" if len(log_rank) < len(request.causes) else None
    fine_gray = {} if sums["withheld"].any() else tests(sums["incidence_excess"], sums["incidence_variance"])
    return TestsOfGroups(log_rank, fine_gray, why_none)


def _test_of(excess: Floats, variance: Floats) -> JointTest | None:
    """Return the score test. A group that shares no site with another adds no degree of freedom."""
    from scipy.special import chdtrc

    values, vectors = np.linalg.eigh(variance)
    known = values > 1e-9 * max(values[-1], 1.0)
    if not (df := int(np.count_nonzero(known))):
        return None
    statistic = float((excess @ vectors[:, known]) ** 2 @ (1 / values[known]))
    return JointTest(statistic=statistic, df=[df], p=float(chdtrc(df, statistic)))
