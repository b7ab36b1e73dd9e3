"""Sums for each band of the follow-up: rates, a hazard ratio for each period, and risks by a time."""

from collections.abc import Iterator
from typing import Self

import numpy as np

from silofit_client.rules.inputs import Limits, Name
from silofit_client.rules.leverage import Mixture
from silofit_client.rules.size import Group, IfSmall, small_group, summed_group
from silofit_client.rules.suppression import Agreement
from silofit_client.uses.additions import Addition
from silofit_client.uses.use import Summed, UsedRows, levels_in, use_of
from silofit_common.arrays import Flags, Floats
from silofit_common.design.bands import Bands
from silofit_common.design.block import Times
from silofit_common.design.selection import Selection
from silofit_common.fields import Label
from silofit_common.formula.status import CENSORED, NO_AND_YES, NO_EVENT_WORDS
from silofit_common.names import find_level, key, spell

EVERYBODY = ""  # in the place of a level


def _is_plainly_censored(level: str) -> bool:
    return key(level) in (CENSORED, *NO_EVENT_WORDS, *(no for no, _ in NO_AND_YES))


class BandsUse(Addition):
    """A screening comes before the status's levels are agreed, so it takes any level as an event that may be one.

    If the agreed levels then say otherwise, that is another use, which is judged when it comes.
    """

    kind = "bands"
    bands: Bands
    censored: Label | None = None  # the level, unless it is plain from its name

    @classmethod
    def in_these(cls, selection: Selection, bands: Bands) -> Self:
        levels = selection.trees[str(selection.target)].labels
        is_plain = [_is_plainly_censored(level) for level in levels] in ([], [True, False])
        return cls(selection=use_of(selection).selection, bands=bands, censored=None if is_plain else levels[0])

    @property
    def spans(self) -> tuple[str, str] | None:
        """A curve's spans would be cut by these bands. Two sets of bands are judged by their vectors."""
        return (self.kind, "") if self.bands.cuts else None

    @property
    def censored_early(self) -> Name:
        """Those who are censored in the first band. Risks are summed with them and without, so they must not be few."""
        return self.rows_name, self._name_of_band(0), "censored"

    def _name_of_band(self, band: int) -> str:
        outcome = self.selection.outcome
        edges = (0.0, *self.bands.cuts, np.inf)[band : band + 2]
        return " ".join([*map(self.name_of, outcome.values if outcome else ()), str(self.censored), *map(repr, edges)])

    def _band_in_words(self, band: int) -> str:
        start, *end = map(spell, (0.0, *self.bands.cuts)[band : band + 2])
        return f"from {start} to {end[0]}" if end else f"after {start}"

    def _levels(self, used: UsedRows) -> Iterator[tuple[str, Flags]]:
        """Yield those of the bands' feature. A number has two, if it is only ever 0 or 1 here."""
        yield EVERYBODY, used.mask
        if (by := self.bands.by) in used.rows.categories:
            levels = levels_in(used.rows.categories[by], used.mask)
            yield from (("=".join(self.level_name(by, label)), members) for label, members in levels)
        elif by and np.isin((numbers := used.rows.columns[by].numbers)[used.mask], (0, 1)).all():
            yield from (("=".join(self.level_name(by, str(code))), used.mask & (numbers == code)) for code in (0, 1))

    def _follow_up(self, used: UsedRows) -> tuple[Times, Flags]:
        """Return the times and the events, for all the rows of the part."""
        rows = used.rows
        times = rows.times(rows.train)
        assert times is not None
        start, stop = np.zeros((2, len(used.mask)))
        start[rows.train], stop[rows.train] = 0.0 if times.start is None else times.start, times.stop
        is_event = used.mask.copy()
        for level, members in levels_in(rows.categories[str(self.selection.target)], used.mask):
            if find_level(level, [self.censored]) if self.censored else _is_plainly_censored(level):
                is_event &= ~members
        return Times(start, stop, times.strata), is_event

    def _each_band(self, used: UsedRows) -> Iterator[tuple[int, Flags, Floats]]:
        """Yield each band with its events, and each row's time at risk in it. A risk counts no later event."""
        times, is_event = self._follow_up(used)
        ending_in = self.bands.ending_in(times)
        for band, lengths in enumerate(self.bands.lengths_in(times).T):
            yield band, is_event & (ending_in == band) & (band == 0 or self.bands.made_for != "risks"), lengths

    def groups(self, used: UsedRows, limits: Limits) -> Iterator[Group]:
        is_of_risks = self.bands.made_for == "risks"
        cure = "Choose another time for --at" if is_of_risks else "Use fewer --bands, or merge levels"
        levels = list(self._levels(used))
        for band, events, lengths in self._each_band(used):
            for level, members in levels:
                known_as = self.rows_name, self._name_of_band(band), level
                when = self._band_in_words(band) + f" in a level of '{self.bands.by}'" * bool(level)
                what = f"there are too few events {when}. {cure}"
                if band == 0 or not is_of_risks:
                    yield small_group((*known_as, "events"), members & events, limits, what)
                what = f"too few people are followed {when}. {cure}"
                yield summed_group((*known_as, "at risk"), members & (lengths > 0), limits, what)
                if self.bands.made_for == "rates":  # the others' time at risk is the band's whole length
                    what = f"too few people enter or leave {when}. {cure}"
                    is_partial = (lengths > 0) & (lengths < np.diff([0.0, *self.bands.cuts, np.inf])[band])
                    yield small_group((*known_as, "partial"), members & is_partial, limits, what)
        if is_of_risks:
            times, is_event = self._follow_up(used)
            early = used.mask & ~is_event & (times.stop < self.bands.cuts[0])
            yield Group(self.censored_early, early, limits.min_level_rows, IfSmall.SUPPRESS, hides=self.censored_early)

    def vectors(self, used: UsedRows, agreement: Agreement) -> Iterator[Summed]:
        one = self.whole.constant(used)
        variables = str(self.selection.target), *filter(None, [self.bands.by])
        levels = list(self._levels(used))
        vectors = []
        for band, events, lengths in self._each_band(used):
            summed = {"events": events, "time": lengths} if self.bands.made_for == "rates" else {"events": events}
            vectors += [
                one.of(f"{what} {self._name_of_band(band)} {level}", members * values, *variables)
                for what, values in summed.items()
                for level, members in levels
                if (members * values).any()
            ]
        return self._summed_with(used, vectors)

    def advice(self, mixture: Mixture) -> str | None:
        return super().advice(mixture) or (
            "leverage: a band of time rests on one person, by itself or beside the bands of another analysis. Use "
            "fewer --bands, or the same times in every analysis"
        )
