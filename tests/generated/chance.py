"""Seeded random choices."""

import numpy as np


class Chance(np.random.Generator):
    def __init__(self, *seeds: int) -> None:
        super().__init__(np.random.PCG64(seeds))

    def happens(self, share: float) -> bool:
        return bool(self.random() < share)

    def one_of(self, *choices):
        return choices[self.integers(len(choices))]

    def some_of(self, choices, count: int) -> list:
        return [choices[place] for place in self.permutation(len(choices))[:count]]
