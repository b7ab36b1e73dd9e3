"""The Flower Grid that every strategy trains through, built in or not.

It turns a strategy's messages into requests that the sites can judge, and asks for their total, under masks if the run
has them. That total comes back as one reply, which weighs as much as all its rows. Only a strategy that needs each
site's own update gets a reply from each.
"""

import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict

from silofit_common.arrays import Floats
from silofit_common.errors import InputError, RunError
from silofit_common.names import listing
from silofit_common.seeds import generator
from silofit_common.spec.analyses import RegressionByRounds
from silofit_common.statistics.request import Request, Sums
from silofit_common.statistics.training import MeasuringRequest, Train
from silofit_common.wire import flower
from silofit_common.wire.arrays import laid_out_as
from silofit_server.federation.totals import Total
from silofit_server.grids.base import NamedGrid
from silofit_server.rounds.asking import GRADIENT, evaluation_request, request_in, with_sharing
from silofit_server.rounds.sampling import Sampler, Standby
from silofit_server.rounds.scale import next_scale
from silofit_server.session.checkpoint import Training
from silofit_server.session.session import Session
from silofit_server.survey.outcomes import with_classes
from silofit_server.survey.survey import Survey

# Flower's strategies look for more nodes once a second. After this many looks in vain, none will come.
MOST_IDLE_LOOKS = 4


@dataclass(frozen=True)
class Turn:
    """What was asked of some sites, and their total."""

    request: MeasuringRequest
    total: Total


class SummingGrid(NamedGrid):
    state: Training
    sampler: Sampler

    def __init__(self, session: Session, analysis: RegressionByRounds, survey: Survey) -> None:
        self._run = session.federation.courier.grid.run
        self.federation = session.federation
        self.analysis = with_classes(analysis, survey.plan.selection)
        self.survey = survey
        self.quorum = analysis.quorum(len(self.federation.roster))
        self.replies_by_site = analysis.has_resistant_aggregate
        self.is_for_own_code = False  # the analyst's, which a site's policy must allow
        self.rounds = 0  # that have been trained through it
        self.last_round: Turn | None = None
        self._last_evaluation: Turn | None = None
        self._slow_share = session.setup.stragglers
        self._nodes = {site: flower.node_id(site) for site in self.federation.roster}
        self._names = {node: site for site, node in self._nodes.items()}
        self._idle_looks: list[float] = []

    def begin(self, state: Training) -> None:
        self.state = state
        self.rounds = state.round
        self.sampler = Sampler(self.analysis, self.federation.roster, state.shuffled)
        if state.deck is not None:
            self.sampler.deck, self.sampler.dealt = state.deck, state.round

    def connected(self) -> dict[str, int]:
        """Return the whole roster. A round that picks a site which is away goes on without it."""
        return self._nodes

    def get_node_ids(self) -> Iterable[int]:
        if not self._idle_looks or time.monotonic() - self._idle_looks[-1] > 0.9:
            self._idle_looks.append(time.monotonic())
        if len(self._idle_looks) > MOST_IDLE_LOOKS:
            raise InputError(
                f"The strategy waits for more sites than the {len(self._nodes)} there are. Lower its minimums."
            )
        return list(self._nodes.values())

    @property
    def passes(self) -> float:
        """How many sites' work has counted so far, as a share of all the sites. It passes 1 after a cycle."""
        return self.state.heard / len(self.survey.sites)

    def with_stand_ins(self, picked: list[str], number: int) -> list[str]:
        """Return the picked sites and as many again, for a request that needs an entry for each of its sites."""
        return [
            *picked,
            *islice(Standby(self.sampler, number, picked), max(len(picked), self.federation.smallest_group)),
        ]

    def evaluate(self, coefficients: Floats, gradient: bool = False) -> Turn:
        """Ask all the sites about these weights, unless that has just been done."""
        request = evaluation_request(self.analysis, self.state, coefficients, gradient)
        last = self._last_evaluation
        if last is None or not _answers_too(last.request, request):
            last = self._last_evaluation = Turn(request, self.federation.ask(request, need=self.quorum))
        return last

    def evaluate_for_a_round(self, gradient: bool = False) -> Turn:
        """Evaluate the present weights, for a strategy whose next round depends on that."""
        turn = self.evaluate(self.state.coefficients, gradient)
        self._follow_scale(turn)
        return turn

    def _follow_scale(self, turn: Turn) -> None:
        if turn.request.thresholds:
            self.state.delta = next_scale(
                self.state.delta, turn.request.thresholds, turn.total.sums, self.survey, self.passes
            )

    def objective(self, turn: Turn) -> float:
        """Return the mean loss of the turn's rows at the weights that they were sent, with the penalty."""
        mean = float(turn.total["loss"]) / max(float(turn.total["rows"]), 1.0)
        return mean + self.state.penalty.value(turn.request.coefficients)

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        raise InputError("These sites answer only `send_and_receive`, since their answers are added up together.")

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        return []

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> Iterable[Message]:
        by_site = {self._names[each.metadata.dst_node_id]: each for each in messages}
        if not by_site:
            return []
        self._idle_looks = []
        trains = next(iter(by_site.values())).metadata.message_type.startswith("train")
        turns = self._train(by_site) if trains else self._measure(by_site)
        return [reply for message, turn in turns for reply in self._replies(message, turn)]

    def _requests(self, by_site: Mapping[str, Message]) -> list[tuple[Message, MeasuringRequest, list[str]]]:
        """Return each different request, with a message that asks for it and with its sites."""
        read: dict[int, tuple[bytes, ...]] = {}
        found: dict[tuple[bytes, ...], tuple[Message, MeasuringRequest, list[str]]] = {}
        are_alike = len({id(each.content) for each in by_site.values()}) == 1
        for site, message in by_site.items():
            if id(message.content) not in read:
                request = request_in(message, self.analysis, self.survey, self.state, self.is_for_own_code)
                read[id(message.content)] = name = () if are_alike else tuple(request.pack())
                found.setdefault(name, (message, request, []))
            found[read[id(message.content)]][2].append(site)
        if len(found) > 1 and self.federation.secure:
            raise InputError(
                "The strategy sends each site its own message, and masks need one for all. Give --secure off."
            )
        return list(found.values())

    def _measure(self, by_site: Mapping[str, Message]) -> list[tuple[Message, Turn]]:
        turns = []
        for message, request, sites in self._requests(by_site):
            if len(sites) == len(self._nodes) and not self.replies_by_site:
                turns.append((message, self.evaluate(request.coefficients)))
            else:
                standby = Standby(self.sampler, self.rounds, sites) if self.federation.secure else ()
                turns.append((message, Turn(request, self.federation.ask(request, sorted(sites), 1, standby))))
        return turns

    def _train(self, by_site: Mapping[str, Message]) -> list[tuple[Message, Turn]]:
        number = self.rounds + 1
        if len(by_site) == len(self._nodes):  # a Flower strategy that picks everybody leaves the choice to the job
            by_site = {site: by_site[site] for site in self.sampler.pick(number)}
        else:
            by_site = {site: each for site, each in by_site.items() if self.sampler.is_there(site, number)} or by_site
        requests = self._requests(by_site)
        turns = []
        for message, request, picked in requests:
            request, picked = self._with_stragglers(request, picked, number)
            if self.analysis.local and isinstance(request, Train):
                request = with_sharing(request, self.state, self.with_stand_ins(picked, number))
            standby: Iterable[str] = ()
            if len(requests) == 1:
                standby = Standby(self.sampler, number, picked, request.may_go_to)
            total = self.federation.ask(request, sorted(picked), min(self.quorum, len(picked)), standby)
            turns.append((message, Turn(request, total)))
        self.rounds = number
        self._take_in(Turn(turns[0][1].request, _together([turn.total for _, turn in turns])))
        return turns

    def _with_stragglers(
        self, request: MeasuringRequest, picked: list[str], number: int
    ) -> tuple[MeasuringRequest, list[str]]:
        """Simulate slow sites. With a time budget they send what they have, and without one they miss the round."""
        if not (self._slow_share and isinstance(request, Train)):
            return request, picked
        slow = picked[: round(self._slow_share * len(picked))]
        if request.budget is None:  # one site always remains
            return request, picked[len(slow) :] or picked[:1]
        random = generator(self.analysis.seed, "stragglers", number)
        return request.but(stragglers={site: int(random.integers(1, max(request.epochs, 2))) for site in slow}), picked

    def _take_in(self, turn: Turn) -> None:
        """Keep what follows from a round whatever the strategy: who took part, the scale, and what rules share."""
        total = turn.total
        state = self.state
        if total.diverged and turn.request.loss.family:  # the fit is at fault, and not that site
            raise RunError(
                f"In round {self.rounds} the fitted values at {listing(total.diverged)} were impossible for the "
                "family. No model was saved. Use the family's own link, or --strategy exact."
            )
        self.last_round = turn
        state.count_in(total.sites)
        self.sampler.put_back(total.clear)
        state.deck = self.sampler.deck
        self._follow_scale(turn)
        if isinstance(turn.request, Train) and turn.request.sharing:
            state.memory["shared"] = state.memory.get("shared", 0.0) + total["shared"] / self.survey.rows
            state.last_turns |= dict.fromkeys(total.sites, self.rounds)

    def _replies(self, message: Message, turn: Turn) -> Iterable[Message]:
        total = turn.total
        answers = zip(total.sites, total.each, strict=True) if self.replies_by_site else [(total.sites[0], total.sums)]
        for site, sums in answers:
            [asked] = flower.copies(message, [self._nodes[site]])
            own = getattr(total.clear[site], "metrics", None) if self.replies_by_site else None
            yield flower.reply(_content_of(sums, message, own or {}), asked)


def _answers_too(asked: Request, wanted: Request) -> bool:
    ours, theirs = dict(asked), dict(wanted)
    has_all = (
        ours["gradient"] >= theirs["gradient"] and ours["loss"] == theirs["loss"] and ours["plan"] is theirs["plan"]
    )
    return bool(has_all and np.array_equal(ours["coefficients"], theirs["coefficients"]))


def _together(totals: Sequence[Total]) -> Total:
    if len(totals) == 1:
        return totals[0]
    return Total(
        {name: np.sum([each[name] for each in totals], axis=0) for name in totals[0].sums},
        {site: clear for each in totals for site, clear in each.clear.items()},
        {site: why for each in totals for site, why in each.left_out.items()},
        [site for each in totals for site in each.diverged],
    )


def _content_of(sums: Sums, asked: Message, metrics: Mapping[str, Any]) -> RecordDict:
    """Return the reply that Flower's strategies expect: mean weights as `arrays`, and rows as `num-examples`."""
    rows = max(int(sums["rows"]), 1)
    loss = float(sums["loss"]) / rows
    metrics = {**metrics, "num-examples": rows, "loss": loss}
    content = RecordDict()
    if "coefficients" in sums:
        metrics["train_loss"] = loss  # as QFedAvg names it
        content["arrays"] = laid_out_as(next(iter(asked.content.array_records.values())), sums["coefficients"] / rows)
        if sums["steepness"].size:
            metrics["curvature"] = float(sums["steepness"][0]) / rows
        if sums["control"].size:
            content["control"] = ArrayRecord([sums["control"] / rows])
    elif asked.metadata.message_type == GRADIENT:
        content["arrays"] = ArrayRecord([sums["gradient"] / rows])
    content["metrics"] = MetricRecord(metrics)
    return content
