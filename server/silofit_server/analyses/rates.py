"""Incidence rates by group and by band of the follow-up, and those standardised over the bands."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.console import Say
from silofit_common.design.bands import Bands
from silofit_common.design.blur import variance_factor
from silofit_common.design.plan import Plan
from silofit_common.design.selection import Selection
from silofit_common.errors import InputError
from silofit_common.formula.status import event_of
from silofit_common.names import listing, spell
from silofit_common.results.description import ALL
from silofit_common.results.rates import Rate, RateTable
from silofit_common.spec.analyses import Rates
from silofit_common.spec.standard import population_in
from silofit_common.statistics.request import Request
from silofit_common.statistics.survey import Declaration
from silofit_common.statistics.survival import BandTotals, FollowUp
from silofit_server.analyses.follow_up import people_in
from silofit_server.analyses.procedure import Procedure
from silofit_server.analyses.surveyed import declare, opening_requests
from silofit_server.federation.federation import Stage
from silofit_server.inference.poisson_rates import with_limits
from silofit_server.session.session import Session
from silofit_server.survey.columns import Catalogue
from silofit_server.survey.outcomes import plan_by_group
from silofit_server.survey.selection import select_by_group
from silofit_server.survey.status import other_endings
from silofit_server.survey.survey import site_record

Totals = tuple[Floats, Floats]  # a group's events and its time at risk, in each band


@dataclass(frozen=True)
class CountRates(Procedure[RateTable]):
    analysis: Rates

    def select(self, catalogue: Catalogue, note: Say) -> Selection:
        return select_by_group(self.analysis, catalogue, note)

    def _request(self, plan: Plan) -> BandTotals:
        by = next(iter(plan.selection.features), None)
        return BandTotals(plan=plan, bands=Bands(made_for="rates", cuts=self.analysis.cuts, by=by))

    def asks(self, plan: Plan) -> list[Request]:
        return [*opening_requests(self.analysis, plan), FollowUp(plan=plan), self._request(plan)]

    def check_levels(self, selection: Selection, declared: Mapping[str, Declaration]) -> None:
        plan_by_group(self.analysis, selection, declared)

    def run(self, session: Session) -> RateTable:
        selection, declared = declare(session, self)
        plan = plan_by_group(self.analysis, selection, declared)
        session.federation.stage = Stage("the rates")
        request = self._request(plan)
        sums = session.federation.ask(request).sums
        if not sums["person_time"].any():
            raise InputError("Every time is 0, so nobody was followed.")
        groups = dict(zip(request.groups, zip(sums["events"], sums["person_time"], strict=True), strict=True))
        groups = groups if plan.levels else {}
        groups[ALL] = sums["events"].sum(axis=0), sums["person_time"].sum(axis=0)
        options = session.job.options
        spread = variance_factor(selection)
        return RateTable(
            time=self.analysis.model.formula.times[-1].name,
            by=request.bands.by,
            event=event_of(plan.selection.trees[str(selection.target)]),
            other_endings=other_endings(self.analysis, plan.selection, declared),
            rates=[rate for each in groups.items() for rate in self._rates_of(*each, options.per, spread)],
            standardised=self._standardised(session, groups, spread) if options.standard else {},
            people=people_in(session.federation.ask(FollowUp(plan=plan)).sums),
            labels={name: label for each in declared.values() for name, label in each.labels.items()},
            sites={site: site_record(each) for site, each in declared.items()},
            **session.facts,
        )

    def _rates_of(self, group: str, totals: Totals, per: float, spread: float) -> Iterator[Rate]:
        """Yield the rate in each band in which somebody was followed, and then that over all the time."""
        cuts = self.analysis.cuts
        bands: list[tuple[float | None, float | None, float, float]]
        bands = list(zip((0.0, *cuts), (*cuts, None), *totals, strict=True)) if cuts else []
        for start, end, events, time in [*bands, (None, None, totals[0].sum(), totals[1].sum())]:
            if time > 0:
                yield Rate(group, start, end, round(events), float(time), *with_limits([events], [per / time], spread))

    def _standardised(
        self, session: Session, groups: Mapping[str, Totals], spread: float
    ) -> dict[str, tuple[float, float, float]]:
        """Return each group's mean of the bands' rates, weighted by the standard population."""
        options = session.job.options
        starts = np.array([0.0, *self.analysis.cuts])
        times, people = zip(*population_in(str(options.standard)).items(), strict=True)
        population = np.bincount(np.searchsorted(starts, times, "right") - 1, people, len(starts))
        is_followed = groups[ALL][1] > 0
        if (is_followed & (starts < min(times))).any():
            session.note(f"The standard population starts at {spell(min(times))}, so earlier time is not in its rates.")
        if len(lacking := starts[~is_followed & (population > 0)]):
            session.note(
                f"Nobody was followed in the band from {listing(map(spell, lacking), 40)}, so the standardised rates "
                "are for the other bands alone."
            )
        used = is_followed & (population > 0)
        found = {}
        for group, (events, time) in groups.items():
            if used.any() and time[used].all():
                weights = options.per * population[used] / population[used].sum() / time[used]
                found[group] = with_limits(events[used], weights, spread)
            else:
                session.note(f"'{group}' has no standardised rate, since it has no time at risk in some band.")
        return found
