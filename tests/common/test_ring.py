import math
import os

import numpy as np
import pytest

from silofit_common.crypto.ring import WIDE
from silofit_common.statistics.masking import NEIGHBOURS, circle, neighbours, threshold


def test_masked_vectors_add_up_to_the_correctly_rounded_sum():
    random = np.random.default_rng(0)
    vectors = random.normal(size=(5, 300)) * 10.0 ** random.integers(-55, 68, size=(5, 300))
    masks = [WIDE.mask(os.urandom(32), 300) for _ in range(5)]
    sent = [WIDE.to_bytes(WIDE.encode(v) + masks[i] - masks[i - 1], 300) for i, v in enumerate(vectors)]
    total = WIDE.decode(sum(map(int.from_bytes, sent)), 300, 5)
    assert total.tolist() == [math.fsum(column) for column in vectors.T]


@pytest.mark.parametrize("value", [1e72, -1e300, np.inf, np.nan])
def test_a_value_outside_the_range_is_an_error(value):
    with pytest.raises(OverflowError):
        WIDE.encode(np.array([1.0, value]))


def test_a_mask_that_is_left_over_is_caught():
    with pytest.raises(ValueError, match="do not cancel"):
        WIDE.decode(WIDE.encode(np.ones(3)) + WIDE.mask(bytes(32), 3), 3, 1)


@pytest.mark.parametrize("size", [2, 3, 4, 16, 17, 18, 100])
def test_neighbours_are_mutual_and_the_threshold_is_a_majority(size):
    order = circle(frozenset(map(str, range(size))))
    peers = {name: neighbours(order, position) for position, name in enumerate(order)}
    assert all(name in peers[peer] for name in order for peer in peers[name])
    assert {len(each) for each in peers.values()} == {min(size - 1, NEIGHBOURS)}
    holders = len(peers[order[0]])
    assert holders >= threshold(holders) > (holders + 1) / 2 or size == 2
