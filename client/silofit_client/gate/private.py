"""The gate's part in a private run: the policy that holds there, the charge, and the noise.

No rule here looks at a row, since even a refusal would then be a release without noise.
"""

from dataclasses import dataclass

import numpy as np

from silofit_client.answers.answer import ANSWERS, Answer
from silofit_client.answers.footprint import Footprint
from silofit_client.gate.approval import Allowance
from silofit_client.gate.budget import Budget
from silofit_client.gate.groups import check_unmasked
from silofit_client.gate.noise import sampler
from silofit_client.gate.policy import Policy
from silofit_client.site import Site
from silofit_common.statistics.noisy import Noisy
from silofit_common.statistics.request import refusal


@dataclass
class PrivateRules:
    site: Site
    policy: Policy
    budget: Budget
    purpose: str = ""  # the present job, in words

    def check(self, footprint: Footprint, allowed: Allowance | None = None) -> None:
        has_noise = footprint.noisy or footprint.will_spend is not None
        limit = self.policy.max_epsilon
        if limit is not None and not (has_noise or footprint.is_plumbing):
            raise refusal(f"max_epsilon = {limit:g}", "this site answers only with noise. Give --epsilon")
        if footprint.opening and footprint.will_spend is not None:
            if not footprint.opening.secure:
                check_unmasked(self.policy)
            sampler()  # a site that cannot add noise says so now
            self.budget.foresee(footprint.will_spend, allowed)
            shown = {name: value for name, value in footprint.opening.job.items() if name not in ("bounds", "levels")}
            self.purpose = "; ".join(f"{name} = {value}" for name, value in shown.items())[:500]

    def release(self, request: Noisy, group: list[str], run: bytes, allowed: Allowance | None = None) -> Answer:
        """`group` is the sites of the masked sum, if it is one."""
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
