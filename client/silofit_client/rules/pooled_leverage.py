"""The leverage rule on the pooled rows, for a person whom their own site's rows do not hide.

The person must stay hidden when any one other site takes its own rows out of the total. The sites' Gram matrices S are
summed three times under masks, and always under a transform that the server does not know.

1. The server returns the total distorted at random. A person who stands out even in that is refused now, before
   any site learns more.
2. The sites whiten by it, and sum again. The server returns this total. No site distorts its own S, or the two
   totals would differ by a multiple of it.
3. The sites whiten by that, and sum the squares. F = ΣS − √(ΣS²) is a lower bound on the total less any one site.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np

from silofit_client.rules.leverage import MOST_LEVERAGE, ROUNDING, Standout, leverage_of, mixture_of
from silofit_common.arrays import Flags, Floats
from silofit_common.maths.distortion import inverse_root, random_rotation

# The total less another site is at least F, and is at least this site's own S. So it is at least any blend of the two.
BLENDS = (1.0, 0.7, 0.3, 0.05)
SURELY_SHOWN = 0.999  # the distortion only raises a leverage
LEAST_COVER = 1e-8  # of a whitened total. Less is rounding error

Sizes = Mapping[bytes, int]  # by each vector's tag: its size as a power of 2, shifted by a secret amount


class Exposed(NamedTuple):
    """A person who stands out even in the pooled rows."""

    place: int
    shares: Floats  # how much each vector counts in the mixture that sets them apart


@dataclass(frozen=True)
class Share:
    """This site's part in the test for one column."""

    root: Floats  # its Gram matrix is that of the site's vectors
    standouts: Sequence[Standout]
    pooled: Mapping[bytes, int]  # by its tag, the place of each vector that is summed over all the sites
    own: Collection[int]  # the places of those whose sums are seen for this site alone
    shift: Callable[[bytes], int]  # this and the seed come from the sites' common secret
    seed: int

    @cached_property
    def sizes(self) -> Sizes:
        norms = np.linalg.norm(self.root, axis=0)
        present = {tag: norms[place] for tag, place in sorted(self.pooled.items()) if norms[place] > 0}
        return {tag: 4 * round(np.log2(norm) / 4) + self.shift(tag) for tag, norm in present.items()}

    @cached_property
    def _own_part(self) -> tuple[Floats, Floats]:
        """What whitens the vectors that are seen for this site alone, and what then takes them out of each vector.

        No other site hides anybody in those.
        """
        own = np.eye(len(self.root))[:, sorted(self.own)]
        if not own.size:
            return own, np.eye(len(own))
        sizes = np.maximum(np.linalg.norm(self.root @ own, axis=0), 1e-150)
        basis, values, directions = np.linalg.svd(self.root @ own / sizes, full_matrices=False)
        kept = values > ROUNDING * max(values[0], 1.0)
        white = own / sizes @ directions[kept].T / values[kept]
        return white, np.eye(len(own)) - white @ basis[:, kept].T @ self.root

    def _transform(self, agreed: Sizes) -> Floats:
        """Return the map from this site's vectors to the sites' common, secret coordinates."""
        size = len(agreed)
        places = {tag: place for place, tag in enumerate(agreed)}
        to_common = np.zeros((len(self.root), size))
        for tag in self.sizes:
            to_common[self.pooled[tag], places[tag]] = 2.0 ** (self.shift(tag) - agreed[tag])
        random = np.random.default_rng(self.seed)
        mixing = random_rotation(size, random) * random.uniform(0.5, 2.0, size) @ random_rotation(size, random)
        return np.asarray(self._own_part[1] @ to_common @ mixing)

    def gram(self, agreed: Sizes, whiteners: list[Floats]) -> Floats:
        """Return what this site adds in step 1, 2 or 3, which have so many `whiteners` less one."""
        rows = reduce(np.matmul, whiteners, self.root @ self._transform(agreed))
        gram = rows.T @ rows
        return np.asarray(gram @ gram if len(whiteners) == 2 else gram)

    def exposed(self, agreed: Sizes, whiteners: list[Floats], bound: Floats | None) -> Iterator[Exposed]:
        """Yield each person who still stands out. With no bound, this is the test of step 1."""
        if not self.standouts:
            return
        transform = reduce(np.matmul, whiteners, self._transform(agreed))
        own_rows = self.root @ transform
        if bound is None:
            candidates = [transform]
        else:
            blends = (blend * bound + (1 - blend) * own_rows.T @ own_rows for blend in BLENDS)
            candidates = [transform @ inverse_root(each, LEAST_COVER) for each in blends]
        whites = [np.hstack([self._own_part[0], each]) for each in candidates]
        for person in self.standouts:
            white = min(whites, key=lambda each: leverage_of(person.rows @ each))
            if leverage_of(person.rows @ white) <= (SURELY_SHOWN if bound is None else MOST_LEVERAGE):
                continue
            # The distortion smears the mixture over other vectors. One that this person holds nearly alone is plainer.
            if (held_alone := self._held_alone(person.rows, agreed)).any():
                yield Exposed(person.place, held_alone.astype(np.float64))
            else:
                yield Exposed(person.place, mixture_of(person.rows, white, self._norms(self.root, agreed)))

    def _norms(self, root: Floats, agreed: Sizes) -> Floats:
        """Return each vector's norm in `root`, or the least that it has at the largest site."""
        norms = np.linalg.norm(root, axis=0)
        for tag, place in self.pooled.items():
            if tag in agreed:
                norms[place] = max(norms[place], 2.0 ** (agreed[tag] - self.shift(tag)) / 4)
        return np.asarray(norms)

    def _held_alone(self, rows: Floats, agreed: Sizes) -> Flags:
        """Return the vectors that each set this person apart, by themselves or beside the site's own."""
        held = np.square(rows).sum(axis=0) > MOST_LEVERAGE * self._norms(self.root, agreed) ** 2
        own_white, without_own = self._own_part
        in_own = rows @ own_white
        if self.own and leverage_of(in_own) <= MOST_LEVERAGE:
            norms = self._norms(self.root @ without_own, agreed)
            for place in {place for place in self.pooled.values() if norms[place] > 0}:
                in_rest = rows @ without_own[:, place] / norms[place]
                held[place] |= leverage_of(np.column_stack([in_own, in_rest])) > MOST_LEVERAGE
        return np.asarray(held)
