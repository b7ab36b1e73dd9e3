"""The gate's part in a private run: the policy that holds there, the charge, and the noise.

No rule here looks at a row, since even a refusal would then be a release without noise.
"""

from dataclasses import dataclass

import numpy as np

from silofit_client.answers.answer import ANSWERS, Answer
from silofit_client.release.approval import Allowance
from silofit_client.release.budget import Budget
from silofit_client.release.noise import sampler
from silofit_client.release.rules import Rules
from silofit_common.protocol.masking import NewKey, Recover, Unmask
from silofit_common.protocol.noisy import Noisy
from silofit_common.protocol.request import Request, refusal
from silofit_common.protocol.survey import Finish, Identify, PrivateHello

_WITHOUT_ROWS = (Finish, Identify, NewKey, Unmask, Recover)


@dataclass
class PrivateRules:
    rules: Rules
    budget: Budget
    purpose: str = ""  # the present job, in words

    def check(self, request: Request, allowed: Allowance | None = None) -> None:
        if (limit := self.rules.policy.max_epsilon) is not None and not isinstance(
            request, (Noisy, PrivateHello, *_WITHOUT_ROWS)
        ):
            raise refusal(f"max_epsilon = {limit:g}", "this site answers only with noise. Give --epsilon")
        if any(isinstance(part, Noisy) for part in request.parts[1:]):
            raise refusal("sums", "a sum with noise has an exchange of its own")
        if isinstance(request, PrivateHello):
            if not request.secure:
                self.rules.check_unmasked()
            sampler()
            self.budget.foresee(request.cost, allowed)
            shown = {name: value for name, value in request.job.items() if name not in ("bounds", "levels")}
            self.purpose = "; ".join(f"{name} = {value}" for name, value in shown.items())[:500]

    def release(self, request: Noisy, members: int, run: bytes, allowed: Allowance | None = None) -> Answer:
        """`members` is the size of the masked sum's group, or 1."""
        site, most = self.rules.site, self.rules.policy.min_honest_sites
        self.rules.check_selection(request.plan.selection)
        if most is not None and request.sharers(members) > most:
            raise refusal(
                f"min_honest_sites = {most}", "the noise would be shared among more sites than are assumed honest"
            )
        with_noise, answer = sampler(), ANSWERS[type(request)]
        self.budget.charge(request.cost, run.hex(), self.purpose or request.summed[0], allowed)
        step, total = request, np.zeros(request.size)
        for _ in range(request.steps):
            noisy = with_noise(request.flatten(answer(site, step).sums), request.sensitivity, request.noise_sd(members))
            step, total = step.after(noisy, total)
        return Answer(request.split(total))
