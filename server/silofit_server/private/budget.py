"""The server's own account of a private run. Each site keeps the account that binds."""

import math
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from silofit_common.errors import RunError
from silofit_common.maths.accounting import epsilon_of
from silofit_common.results.sections import Privacy
from silofit_common.spec.analyses import Noise
from silofit_common.statistics.noisy import Noisy
from silofit_common.statistics.request import Sums
from silofit_server.federation.federation import AbsenceError
from silofit_server.session.checkpoint import Spent, Unopened
from silofit_server.session.session import Session

MOST_TRIES = 3  # of one sum


class Released(NamedTuple):
    sums: Sums
    sd: float  # of the noise in each of them
    sites: list[str]


@dataclass
class PrivacyBudget:
    session: Session
    noise: Noise
    honest: int = 1

    @property
    def state(self) -> Spent:
        return self.session.checkpoint.spent

    @property
    def dilution(self) -> float:
        """The variance of a total's noise, beside the least that would do."""
        return len(self.session.federation.roster) / self.honest

    def unspent(self, site: str) -> float:
        return max(self.noise.cost - self.state.costs.get(site, 0.0), 0.0)

    def left(self, site: str) -> float:
        """Return what the site may still spend. A sum that an interruption lost is asked again for nothing."""
        unopened = self.state.unopened
        costs = unopened.costs_before if unopened else self.state.costs
        return max(self.noise.cost - costs.get(site, 0.0), 0.0)

    def share(self, fraction: float) -> float:
        """Return this fraction of what every site has left."""
        return self.checked(fraction * min(map(self.left, self.session.federation.roster)))

    def checked(self, cost: float) -> float:
        if cost < 1e-12 * self.noise.cost:
            raise RunError(
                "The job's ε was spent on a sum that an interruption lost. "
                "A new run, in another --out, spends it again."
            )
        return cost

    def ask(self, request: Noisy, sites: Sequence[str] | None = None, need: int | None = None) -> Released:
        """Ask for a noisy sum. Each attempt is entered first, since the sites charge for it even if it is cut short.

        A site keeps its last answer, so the same sum over the same sites is charged once.
        """
        federation = self.session.federation
        lost = self.state.unopened
        request = request.but(honest=self.honest, attempt=lost.attempt if lost else secrets.token_hex(16))
        tries = count(1)

        def enter(group: Sequence[str]) -> None:
            question = request.question_to(group)
            if self.state.unopened and self.state.unopened.question == question:
                return
            if next(tries) > MOST_TRIES:
                raise AbsenceError(
                    f"A noisy sum was lost {MOST_TRIES} times, and each try costs the sites ε. Mend the slow or absent "
                    "site, or give a longer --round-timeout, and continue with --resume."
                )
            before = dict(self.state.costs)
            self.state.costs |= {site: self.state.costs.get(site, 0.0) + request.cost for site in group}
            self.state.honest = max(self.state.honest, request.sharers(len(group) if federation.secure else 1))
            self.state.unopened = Unopened(attempt=request.attempt, question=question, costs_before=before)
            self.session.save()

        total = federation.ask(request, sites, need, before=enter)
        self.state.unopened = None
        sd = request.noise_sd(len(total.sites) if federation.secure else 1) * math.sqrt(len(total.sites))
        return Released(total.sums, sd, total.sites)

    def guarantee(self, rows: float) -> Privacy:
        epsilon = epsilon_of(max(self.state.costs.values()), self.noise.delta)
        if epsilon > (wanted := self.noise.epsilon) * (1 + 1e-6):
            self.session.note(
                f"Warning: a sum had to be repeated after a site dropped out, so ε is {epsilon:.3g}, and not "
                f"{wanted:g}."
            )
        elif epsilon > wanted * (1 - 1e-6):
            epsilon = wanted
        return Privacy(
            epsilon=epsilon, delta=self.noise.delta, honest_sites=self.state.honest, rows=max(round(rows), 0)
        )
