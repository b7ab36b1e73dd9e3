"""Everything that a site will compute for a server. A request that is not in ANSWERS has no effect.

Only the gate calls these, and only for a request that the policy allows. They hold no rule: what may be too small to
show goes through the site's `Suppression`.
"""

from silofit_client.answers import (  # noqa: F401  (each registers its answers)
    crossing,
    curves,
    delivery,
    description,
    evaluation,
    exact,
    exposure,
    horizon,
    imputation,
    local_training,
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

__all__ = ["ANSWERS", "FOOTPRINTS", "Answer", "answers"]
