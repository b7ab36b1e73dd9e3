"""The leverage rule on the pooled rows, for a person whom their own site's rows do not hide.

The person must stay hidden when any one other site takes its own rows out of the total. The sites' Gram matrices S are
summed three times under masks, and always under a transform that the server does not know.

1. The server returns the total blurred. A person who stands out even in that is refused now, before any site learns
   more.
2. The sites whiten by it, and sum again. A site with a doubtful person blurs its own S first.
   The server returns this total.
3. The sites whiten by that, and sum the squares. F = ΣS − √(ΣS²) is a lower bound on the total less any one site.
"""

from collections.abc import Iterator
from functools import cached_property, reduce

import numpy as np

from silofit_client.gate.leverage import MOST_LEVERAGE, ROUNDING, leverage_of, mixture_of
from silofit_client.gate.matrix import SideBySide
from silofit_client.gate.wording import TINY_SITE, leverage_reason
from silofit_client.rows.cover import tag_of
from silofit_common.arrays import Flags, Floats
from silofit_common.crypto.keys import derive
from silofit_common.maths.blurring import blur, inverse_root, random_rotation
from silofit_common.statistics.screening import Matrix, Reason

# The total less another site is at least F, and is at least this site's own S. So it is at least any blend of the two.
BLENDS = (1.0, 0.7, 0.3, 0.05)
SURELY_SHOWN = 0.999  # blurring only raises a leverage
LEAST_COVER = 1e-8  # of a whitened total. Less is rounding error


class Share:
    """This site's part in the test for one column."""

    def __init__(self, matrix: SideBySide, secret: bytes) -> None:
        self._matrix = matrix
        self._secret = secret
        self._shared = {tag_of(secret, name): slot for name, slot in matrix.slots.items() if not slot.is_own}
        self._own = [slot for slot in matrix.slots.values() if slot.is_own]

    def listed(self, column: bytes) -> Matrix:
        norms = np.linalg.norm(self._matrix.root, axis=0)
        present = {tag: norms[slot.place] for tag, slot in sorted(self._shared.items()) if norms[slot.place] > 0}
        sizes = (4 * round(np.log2(norm) / 4) + self._shift(tag) for tag, norm in present.items())
        return Matrix(column=column, vectors=tuple(present), sizes=tuple(sizes))

    def _shift(self, tag: bytes) -> int:
        return int.from_bytes(derive(self._secret, "size", tag)[:4])

    @cached_property
    def _own_part(self) -> tuple[Floats, Floats]:
        """No other site hides anybody in the vectors that are seen for this site alone.

        So what those explain is taken out.

        Returns what whitens them, and what then takes them out of each vector.
        """
        root = self._matrix.root
        own = np.eye(self._matrix.width)[:, sorted({slot.place for slot in self._own})]
        if not own.size:
            return own, np.eye(len(own))
        sizes = np.maximum(np.linalg.norm(root @ own, axis=0), 1e-150)
        basis, values, directions = np.linalg.svd(root @ own / sizes, full_matrices=False)
        kept = values > ROUNDING * max(values[0], 1.0)
        white = own / sizes @ directions[kept].T / values[kept]
        return white, np.eye(len(own)) - white @ basis[:, kept].T @ root

    def _transform(self, agreed: Matrix) -> Floats:
        """From this site's vectors to the sites' common, secret coordinates."""
        size = len(agreed.vectors)
        places = {tag: place for place, tag in enumerate(agreed.vectors)}
        norms = np.linalg.norm(self._matrix.root, axis=0)
        to_common = np.zeros((self._matrix.width, size))
        for tag, slot in self._shared.items():
            if norms[slot.place] > 0:
                to_common[slot.place, places[tag]] = 2.0 ** (self._shift(tag) - agreed.sizes[places[tag]])
        random = np.random.default_rng(int.from_bytes(derive(self._secret, "transform", agreed.column)))
        mixing = random_rotation(size, random) * random.uniform(0.5, 2.0, size) @ random_rotation(size, random)
        return np.asarray(self._own_part[1] @ to_common @ mixing)

    def gram(self, agreed: Matrix, whiteners: list[Floats], own_seed: bytes) -> Floats:
        """What this site adds in step 1, 2 or 3, which have so many `whiteners` less one."""
        rows = reduce(np.matmul, whiteners, self._matrix.root @ self._transform(agreed))
        if whiteners and self._matrix.standouts:
            rows = blur(len(rows), np.random.default_rng(int.from_bytes(derive(own_seed, agreed.column)))) @ rows
        gram = rows.T @ rows
        return np.asarray(gram @ gram if len(whiteners) == 2 else gram)

    def exposed(self, agreed: Matrix, whiteners: list[Floats], bound: Floats | None) -> Iterator[tuple[int, Reason]]:
        """The place of each person who still stands out, and why. With no bound, this is the test of step 1."""
        if not self._matrix.standouts:
            return
        transform = reduce(np.matmul, whiteners, self._transform(agreed))
        own_rows = self._matrix.root @ transform
        if bound is None:
            candidates = [transform]
        else:
            blends = (blend * bound + (1 - blend) * own_rows.T @ own_rows for blend in BLENDS)
            candidates = [transform @ inverse_root(each, LEAST_COVER) for each in blends]
        whites = [np.hstack([self._own_part[0], each]) for each in candidates]
        for person in self._matrix.standouts:
            white = min(whites, key=lambda each: leverage_of(person.rows @ each))
            if leverage_of(person.rows @ white) > (SURELY_SHOWN if bound is None else MOST_LEVERAGE):
                yield person.place, self._reason(person.rows, white, agreed)

    def _sizes(self, root: Floats, agreed: Matrix) -> Floats:
        """Each vector's norm in `root`, or the least that it has at the largest site."""
        sizes = np.linalg.norm(root, axis=0)
        for tag, size in zip(agreed.vectors, agreed.sizes, strict=True):
            if slot := self._shared.get(tag):
                sizes[slot.place] = max(sizes[slot.place], 2.0 ** (size - self._shift(tag)) / 4)
        return np.asarray(sizes)

    def _held_alone(self, rows: Floats, agreed: Matrix) -> Flags:
        """The vectors that each set this person apart, by themselves or beside those seen for this site alone."""
        held = np.square(rows).sum(axis=0) > MOST_LEVERAGE * self._sizes(self._matrix.root, agreed) ** 2
        own_white, without_own = self._own_part
        in_own = rows @ own_white
        if self._own and leverage_of(in_own) <= MOST_LEVERAGE:
            sizes = self._sizes(self._matrix.root @ without_own, agreed)
            for place in {slot.place for slot in self._shared.values() if sizes[slot.place] > 0}:
                in_rest = rows @ without_own[:, place] / sizes[place]
                held[place] |= leverage_of(np.column_stack([in_own, in_rest])) > MOST_LEVERAGE
        return np.asarray(held)

    def _reason(self, rows: Floats, white: Floats, agreed: Matrix) -> Reason:
        sizes = self._sizes(self._matrix.root, agreed)
        slots = list(self._matrix.slots.values())
        # The blur smears the mixture over other vectors. One that this person holds nearly alone is the plainer reason.
        held_alone = self._held_alone(rows, agreed)
        shares = held_alone.astype(np.float64) if held_alone.any() else mixture_of(rows, white, sizes)
        reason = leverage_reason(slots, shares[[slot.place for slot in slots]])
        if held_alone.any() or np.linalg.matrix_rank(self._matrix.root) > len(self._matrix.standouts):
            return reason
        return reason.but(text=f"{reason.text}. {TINY_SITE}")
