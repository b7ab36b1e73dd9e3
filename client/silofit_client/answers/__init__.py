"""Everything that a site will compute for a server. A request that is not in ANSWERS has no effect.

Only the gate calls these, and only for a request that the policy allows. So they hold no rule of their own.
"""

from silofit_client.answers import (
    crossing,
    curves,
    delivery,
    description,
    effects,
    evaluation,
    exact,
    glm,
    imputation,
    keys,
    matching,
    noisy,
    own_fit,
    performance,
    random_effects,
    scoring,
    survey,
    survival,
    teaching,
    training,
    unseen,
)
from silofit_client.answers.answer import ANSWERS, FOOTPRINTS, Answer, answers

__all__ = [
    "ANSWERS", "FOOTPRINTS", "Answer", "answers", "crossing", "curves", "delivery", "description", "effects",
    "evaluation", "exact", "glm", "imputation", "keys", "matching", "noisy", "own_fit", "performance", "random_effects",
    "scoring", "survey", "survival", "teaching", "training", "unseen",
]  # fmt: skip
