"""The server's part in finding out whether the sites' rows together hide the people whom one site's rows do not.

It sees only keyed names, capped counts, and matrices under a transform that it does not know. The client's
rules/pooled_leverage.py explains the steps.
"""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.design.blur import Protection
from silofit_common.errors import RunError
from silofit_common.maths.distortion import distortion, inverse_root, random_rotation
from silofit_common.maths.triangles import symmetric
from silofit_common.statistics.masking import KeyShare
from silofit_common.statistics.request import Request
from silofit_common.statistics.screening import (
    POWER,
    CountDoubted,
    Doubt,
    JudgeCounts,
    JudgeLeverage,
    ListVectors,
    MakeSecret,
    MarkRows,
    Matrix,
    NameDoubts,
    NameLargeGroups,
    Reason,
    Screen,
    Screened,
    SumMatrices,
    Verdict,
)
from silofit_server.federation.totals import Total

Marks = Mapping[str, Mapping[str, str]]  # by site and analysis, a fingerprint of the rows

FLOOR = 1e-13  # of the largest eigenvalue. Less is rounding error
WHITENED_FLOOR = 1e-5
MOST_AMENDMENTS = 200
MOST_CAUSES = 2  # that a result gives for its blur


@dataclass(frozen=True)
class Verdicts:
    reasons: dict[str, tuple[Reason, ...]]  # of each site that refuses
    digests: dict[str, dict[str, str]]  # for each site, the fingerprint of each analysis's rows
    relies_on_all: bool  # so no sum may go on without a site
    why_kept_back: tuple[Reason, ...] = ()  # what figures of single sites would have shown
    shows_own: dict[str, tuple[str, ...]] = field(default_factory=dict)  # by site: the analyses with its own figures
    protections: dict[str, Protection] = field(default_factory=dict)  # of the analyses that need any

    @property
    def lifted(self) -> list[Reason]:
        """The reasons that ask for a protection, and refuse nothing."""
        return [reason for own in self.reasons.values() for reason in own if reason.lifted_by]


@dataclass(frozen=True)
class Asking:
    """The sites of a screening."""

    roster: Sequence[str]
    keys: dict[str, KeyShare]  # the courier's
    ask: Callable[[Request], Total]
    ask_each: Callable[[Mapping[str, Request]], Total]

    def marks(self) -> Marks:
        return {site: each.marks for site, each in self.ask(MarkRows()).clear.items()}


def screened(
    sites: Asking, request_for: Callable[[Mapping[str, Protection]], Screen], protections: Mapping[str, Protection]
) -> Verdicts:
    """Return the verdict. The sites are asked again with whatever protection they find that an analysis needs."""
    for _ in range(MOST_AMENDMENTS):
        verdict = with_figures_kept_back(sites, request_for(protections))
        if not verdict.lifted:
            return replace(verdict, protections=dict(protections))
        protections = amended(protections, verdict.lifted, sites.marks)
    raise RunError("The sites could not agree on how to blur the study.")


def amended(
    protections: Mapping[str, Protection], reasons: Sequence[Reason], ask_for_marks: Callable[[], Marks]
) -> dict[str, Protection]:
    """Return the protections with what these reasons ask for. Evening changes the rows, so it comes before blur."""
    found = defaultdict(Protection, protections)
    if to_even := {name for each in reasons if each.lifted_by == "evening" for name in each.analyses}:
        return dict(found) | dict.fromkeys(to_even, Protection(evens_clusters=True))
    marks = sorted(ask_for_marks().items())
    for name in dict.fromkeys(name for each in reasons for name in each.analyses):
        rows = hashlib.sha256(repr([(site, own.get(name)) for site, own in marks]).encode()).hexdigest()[:24]
        why = dict.fromkeys(each.text for each in reasons if name in each.analyses)
        found[name] = found[name].blurred(rows, tuple(why)[:MOST_CAUSES])
    return dict(found)


def with_figures_kept_back(sites: Asking, request: Screen) -> Verdicts:
    """Return the verdict. If some sites' own figures would show another's people, further sites keep theirs back."""
    why_kept_back: dict[Reason, None] = {}
    while True:
        verdicts: dict[str, Verdict] = sites.ask(request).clear
        reasons = _reasons(verdicts)
        is_asked_again = any(each.lifted_by for own in reasons.values() for each in own)
        relying = tuple(site for site, each in verdicts.items() if each.has_doubts)
        pooled = _pooled(sites, relying) if relying and not is_asked_again else {}
        showing = {name for each in verdicts.values() for name in each.shows_own}
        if reasons or not pooled or not showing:
            merged = {site: (*reasons.get(site, ()), *pooled.get(site, ())) for site in sorted({*reasons, *pooled})}
            digests = {site: each.digests for site, each in verdicts.items()}
            return Verdicts(
                merged,
                digests,
                bool(relying),
                tuple(why_kept_back),
                {site: each.shows_own for site, each in verdicts.items()},
            )
        why_kept_back |= dict.fromkeys(reason for each in pooled.values() for reason in each)
        # Only the analyses that are named lose such figures, for as long as they have any.
        named = {name for own in pooled.values() for each in own for name in each.analyses} & showing or showing
        analyses = (_keeping_more_back(each, verdicts) if each.name in named else each for each in request.analyses)
        request = request.but(analyses=tuple(analyses))


def _keeping_more_back(analysis: Screened, verdicts: Mapping[str, Verdict]) -> Screened:
    showing = [site for site, each in verdicts.items() if analysis.name in each.shows_own]
    return analysis.but(keep_back=tuple(verdicts if analysis.keep_back or len(showing) < 3 else showing[-2:]))


def _reasons(verdicts: Mapping[str, Verdict]) -> dict[str, tuple[Reason, ...]]:
    return {site: each.reasons for site, each in verdicts.items() if each.reasons}


def _pooled(sites: Asking, relying: tuple[str, ...]) -> dict[str, tuple[Reason, ...]]:
    large = _large_at_two_sites(sites, relying)
    named = sites.ask(NameDoubts(large_enough=large)).clear
    doubts = _in_order(doubt for each in named.values() for doubt in each.doubts)
    shares = sites.ask(CountDoubted(doubts=doubts))["shares"] if doubts else np.zeros((0, 2))
    needs = np.array([each.need for each in doubts])
    most_at_one_site = np.minimum(np.floor(needs * np.abs(shares[:, 1]) ** (1 / POWER) + 1e-6), needs)
    people = np.rint(needs * shares[:, 0]).astype(int)
    found = list(zip(doubts, people.tolist(), (people - most_at_one_site >= needs).tolist(), strict=True))
    counts = JudgeCounts(
        large_enough=(*large, *(doubt for doubt, _, is_enough in found if is_enough and not doubt.is_tallied)),
        too_small=tuple(doubt for doubt, _, is_enough in found if not is_enough and not doubt.is_tallied),
        tallies=tuple((doubt, min(count, doubt.need)) for doubt, count, _ in found if doubt.is_tallied),
    )
    verdicts: dict[str, Verdict] = sites.ask(counts).clear
    reasons = _reasons(verdicts)
    if columns := sorted({column for each in verdicts.values() for column in each.doubted_columns}):
        for site, more in _leverage(sites, columns, roughly=bool(reasons)).items():
            reasons[site] = (*reasons.get(site, ()), *more)
    return reasons


def _large_at_two_sites(sites: Asking, relying: tuple[str, ...]) -> tuple[Doubt, ...]:
    """Return the groups that need no count. The first site makes a secret, by which each then names its own."""
    first = min(sites.roster)
    keys = {site: sites.keys.pop(site) for site in sites.roster}
    sealed = sites.ask_each({first: MakeSecret(keys=keys)}).clear[first].sealed
    requests = {
        site: NameLargeGroups(
            keys={each: keys[each] for each in (site, first)}, sealed=sealed.get(site, b""), relying=relying
        )
        for site in sites.roster
    }
    holders = Counter(group for each in sites.ask_each(requests).clear.values() for group in each.doubts)
    return _in_order(group for group, count in holders.items() if count > 1)


def _in_order(groups: Iterable[Doubt]) -> tuple[Doubt, ...]:
    return tuple(sorted(set(groups), key=lambda each: (each.group, each.need)))


def _leverage(sites: Asking, columns: Sequence[bytes], roughly: bool) -> dict[str, tuple[Reason, ...]]:
    """Return the reasons by leverage. With `roughly` the study is refused already, so only distorted totals go out."""
    sizes: dict[bytes, dict[bytes, int]] = {column: {} for column in columns}
    for listed in sites.ask(ListVectors(columns=tuple(columns))).clear.values():
        for matrix in listed.matrices:
            known = sizes[matrix.column]
            for vector, size in zip(matrix.vectors, matrix.sizes, strict=True):
                known[vector] = max(known.get(vector, size), size)
    matrices = tuple(
        Matrix(column=column, vectors=tuple(sorted(known)), sizes=tuple(known[each] for each in sorted(known)))
        for column, known in sizes.items()
    )

    def totals(request: SumMatrices) -> list[Floats]:
        total = sites.ask(request)
        return [symmetric(total[str(place)]) for place in range(len(matrices))]

    random = np.random.default_rng()
    rough = []
    for total in totals(SumMatrices(matrices=matrices)):
        white = inverse_root(total, FLOOR * max(np.trace(total), 1.0))
        rough.append(white @ np.linalg.inv(distortion(len(total), random)) @ random_rotation(len(total), random))
    judge = JudgeLeverage(matrices=matrices, rough=tuple(rough))
    if (reasons := _reasons(sites.ask(judge).clear)) or roughly:
        return reasons

    second = totals(SumMatrices(matrices=matrices, rough=judge.rough))
    exact = tuple(inverse_root(total, WHITENED_FLOOR) for total in second)
    squares = totals(SumMatrices(matrices=matrices, rough=judge.rough, exact=exact))
    bounds = [white.T @ total @ white - _root(each) for white, total, each in zip(exact, second, squares, strict=True)]
    return _reasons(sites.ask(judge.but(exact=exact, bounds=tuple(bounds))).clear)


def _root(matrix: Floats) -> Floats:
    values, vectors = np.linalg.eigh(matrix)
    return np.asarray(vectors * np.sqrt(np.maximum(values, 0.0)) @ vectors.T)
