"""The gate's part in a private run: the policy that holds there, the charge, and the noise.

No rule here looks at a row, since even a refusal would then be a release without noise.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from silofit_client.answers.answer import ANSWERS, Answer
from silofit_client.answers.footprint import Footprint
from silofit_client.gate.approval import ApprovedSpending
from silofit_client.gate.budget import Budget
from silofit_client.gate.masking import check_unmasked
from silofit_client.gate.policy import Policy
from silofit_client.site import Site
from silofit_common.arrays import Floats
from silofit_common.statistics.noisy import Noisy
from silofit_common.statistics.request import FaultError, Request, refusal
from silofit_common.statistics.survey import PrivateHello

GRID = -30  # values are rounded to multiples of 2^GRID sensitivities


@dataclass
class PrivateRules:
    site: Site
    policy: Policy
    budget: Budget
    purpose: str = ""  # the present job, in words

    def check(self, request: Request, footprint: Footprint, allowed: ApprovedSpending | None = None) -> None:
        """Refuse a request without noise if the policy needs it, and a run whose noise the budget does not cover."""
        limit = self.policy.max_epsilon
        if limit is not None and not (isinstance(request, Noisy | PrivateHello) or footprint.is_plumbing):
            raise refusal(f"max_epsilon = {limit:g}", "this site answers only with noise. Give --epsilon")
        if isinstance(request, PrivateHello):
            if not request.secure:
                check_unmasked(self.policy)
            sampler()  # a site that cannot add noise says so now
            self.budget.foresee(request.cost, allowed)
            shown = {name: value for name, value in request.job.items() if name not in ("bounds", "levels")}
            self.purpose = "; ".join(f"{name} = {value}" for name, value in shown.items())[:500]

    def release(self, request: Noisy, group: list[str], run: bytes, allowed: ApprovedSpending | None = None) -> Answer:
        """Charge the budget, and return the sums with their noise. `group` is the sites of a masked sum."""
        members = max(len(group), 1)
        self.policy.check_selection(request.plan.selection)
        if self.policy.person:
            raise refusal("person", "the noise protects each row, and here a person may have several")
        honest = self.policy.min_honest_sites
        if honest is not None and request.sharers(members) > honest:
            reason = "the noise would be shared among more sites than are assumed honest"
            raise refusal(f"min_honest_sites = {honest}", reason)
        add_noise = sampler()
        question = request.question_to(group)
        if request.attempt and (kept := self.budget.last_answer(question)):
            return Answer(request.split(np.frombuffer(kept)))
        self.budget.charge(request.cost, run.hex(), self.purpose or request.summed[0], allowed)
        step = request
        total = np.zeros(request.size)
        for _ in range(request.steps):
            exact = request.flatten(ANSWERS[type(request)](self.site, step).sums)
            step, total = step.after(add_noise(exact, request.sensitivity, request.noise_sd(members)), total)
        if request.attempt:
            self.budget.keep_answer(question, total.tobytes())
        return Answer(request.split(total))


def sampler() -> Callable[[Floats, float, float], Floats]:
    """Return a function of a sum, its sensitivity and the sd of the noise. It adds Gaussian noise to the sum.

    That comes from OpenDP's exact sampler and the system's own randomness. No seed reaches it.
    """
    try:
        from opendp.domains import atom_domain, vector_domain
        from opendp.measurements import make_gaussian
        from opendp.metrics import l2_distance
        from opendp.mod import enable_features
    except ImportError:
        raise FaultError("input", 'differential privacy needs OpenDP there: pip install "silofit[privacy]"') from None
    enable_features("contrib")

    def with_noise(values: Floats, sensitivity: float, sd: float) -> Floats:
        domain = vector_domain(atom_domain(T=float, nan=False), size=len(values))
        rounding = 1 + math.sqrt(len(values)) * 2.0**GRID  # it adds that much to the sensitivity
        mechanism = make_gaussian(domain, l2_distance(T=float), rounding * sd / sensitivity, k=GRID)
        return np.multiply(np.array(mechanism(values / sensitivity), np.float64), sensitivity)

    return with_noise
