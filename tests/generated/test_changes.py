"""Changes to a drawn table or study that must not matter do not. `make fuzz` draws many more."""

from collections.abc import Iterator
from itertools import count, islice

import pytest

from generated.chance import Chance
from generated.changes import CHANGES
from generated.studies import draw_study
from generated.verdicts import REFUSED, Verdict, after_a_change, outcome_of

pytestmark = pytest.mark.thorough
ANSWERED_DRAWS = 2
MOST_DRAWS = 12


def verdicts_of(change) -> Iterator[Verdict]:
    """Judge the draws to which the change applies. Each change has its own seeds, which skip through the models."""
    for seed in count(1000 + 500 * CHANGES.index(change), 11):
        draw = draw_study(seed)
        if changed := change(Chance(seed, 1), draw):
            yield after_a_change(draw, outcome_of(draw), changed)


@pytest.mark.parametrize("change", CHANGES, ids=lambda change: change.__name__)
def test_the_figures_stay_the_same(change):
    verdicts = islice(verdicts_of(change), MOST_DRAWS)
    answered = list(islice((each for each in verdicts if each.kind != REFUSED), ANSWERED_DRAWS))
    failures = [str(each) for each in answered if each.is_failure]
    assert not failures, "\n\n".join(failures)
    assert len(answered) == ANSWERED_DRAWS
