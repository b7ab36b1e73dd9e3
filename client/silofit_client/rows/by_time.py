"""A large table's rows from the latest time to the earliest, for Cox's sums over risk sets.

The rows are dealt into spans of time on the site's own disk. The rows of later spans are at risk all through an
earlier one, where they count only by the total, mean and covariance of their terms, weighted by their risks. So a few
made-up rows with the same moments can stand in for them, and each span is then an ordinary block.
"""

import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.design.block import Block, Times
from silofit_common.likelihoods.cox import strata_of
from silofit_common.likelihoods.hazard import log_of
from silofit_common.maths.grouping import members_of

SPAN_CELLS = 2**18
_BEFORE_THE_TERMS = 5  # a stored row has its time, its stratum, its y, its weight and its offset


class ByTime:
    def __init__(self, blocks: Iterable[Block], sample: Block, rows: int) -> None:
        self._width = _BEFORE_THE_TERMS + sample.z.shape[1]
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._pieces: dict[int, list[tuple[int, int]]] = defaultdict(list)  # of each span: where, and how many rows
        times = _stored(sample)[:, 0]
        spans = rows * len(times) // max(len(sample), 1) * self._width // SPAN_CELLS + 1
        edges = np.unique(np.quantile(times, np.linspace(0, 1, spans + 1), method="lower")) if len(times) else times
        for values in map(_stored, blocks):
            # An edge may be the time of most rows, as at a study's end. So its events and its other rows lie apart.
            below = np.searchsorted(edges, values[:, 0])
            is_at_an_edge = np.searchsorted(edges, values[:, 0], "right") > below
            spans_of = 3 * below + is_at_an_edge * (2 - (values[:, 2] > 0))
            for own in members_of(spans_of):
                self._pieces[int(spans_of[own[0]])].append((self._file.tell(), len(own)))
                values[own].tofile(self._file)

    def _read(self, pieces: list[tuple[int, int]]) -> Block:
        parts = []
        for start, count in pieces:
            self._file.seek(start)
            parts.append(np.fromfile(self._file, np.float64, count * self._width).reshape(count, -1))
        values = np.vstack(parts)
        stop, strata, y, weights, offset = values[:, :_BEFORE_THE_TERMS].T
        return Block(values[:, _BEFORE_THE_TERMS:], y, weights, offset, Times(None, stop, strata.astype(np.int64)))

    def _spans(self) -> Iterator[Block]:
        """Tied events must stay together. Rows that merely end at one time need not."""
        for span, pieces in sorted(self._pieces.items(), reverse=True):
            yield from (self._read([each]) for each in pieces) if span % 3 == 2 else [self._read(pieces)]

    def blocks(self, coefficients: Floats) -> Iterator[Block]:
        """Yield blocks of one stratum each. Their Cox sums at these coefficients add up to the whole table's."""
        later: dict[int, Floats] = {}  # for each stratum, the Gram matrix of 1 and the terms, weighted by the risks
        for span in self._spans():
            for block in map(span.take, members_of(span.at_risk.strata)):
                stratum = int(block.at_risk.strata[0])
                moments = later.get(stratum)
                yield block if moments is None else Block.stacked([block, _stand_ins(moments, stratum, coefficients)])
                terms = np.column_stack([np.ones(len(block)), block.z])
                risks = block.weigh(np.exp(block.eta(coefficients)))
                later[stratum] = terms.T * risks @ terms + (0.0 if moments is None else moments)

    def baseline(self, coefficients: Floats) -> Callable[[Block], Floats]:
        """Return a function that gives any rows the logarithm of Cox's baseline hazard over their time at risk."""
        steps: dict[int, list[Floats]] = defaultdict(list)
        for block in self.blocks(coefficients):
            for _, stratum in strata_of(block, coefficients):
                steps[int(block.at_risk.strata[0])].append(np.array([stratum.event_times, stratum.hazards]))
        joined = {stratum: np.hstack(own[::-1]) for stratum, own in steps.items()}
        so_far = {stratum: (ticks, np.cumsum(np.append(0.0, own))) for stratum, (ticks, own) in joined.items()}

        def of_rows(block: Block) -> Floats:
            times = block.at_risk
            start = np.full(len(block), -1.0) if times.start is None else times.start
            hazards = np.zeros(len(block))
            for rows in members_of(times.strata):
                ticks, totals = so_far.get(int(times.strata[rows[0]]), (np.zeros(0), np.zeros(1)))
                before, after = (totals[np.searchsorted(ticks, each[rows], "right")] for each in (start, times.stop))
                hazards[rows] = after - before
            return np.asarray(log_of(hazards))

        return of_rows


def _stored(block: Block) -> Floats:
    """Return the rows as they are stored. One that enters late is taken out again by a negative row at its start."""
    times = block.at_risk
    offset = np.zeros(len(block)) if block.offset is None else block.offset
    values = np.column_stack([times.stop, times.strata, block.y, block.weigh(np.ones(len(block))), offset, block.z])
    if times.start is None:
        return values
    entries = values.copy()
    entries[:, 0], entries[:, 2], entries[:, 3] = times.start, 0.0, -values[:, 3]
    return np.vstack([values, entries])


def _stand_ins(moments: Floats, stratum: int, coefficients: Floats) -> Block:
    """Make two rows on each axis of the covariance, never with an event."""
    total = moments[0, 0]
    is_usable = total > 0 and np.isfinite(moments).all()
    mean = moments[0, 1:] / total if is_usable else np.zeros(len(coefficients))
    values, axes = np.linalg.eigh(moments[1:, 1:] / total - np.outer(mean, mean) if is_usable else np.diag(mean))
    reach = (axes * np.sqrt(np.maximum(values, 0.0) * len(mean))).T
    z = np.vstack([mean + reach, mean - reach])
    weights = np.full(len(z), max(total, 0.0) / len(z))
    return Block(
        z, np.zeros(len(z)), weights, -z @ coefficients, Times(None, np.full(len(z), np.inf), np.full(len(z), stratum))
    )
