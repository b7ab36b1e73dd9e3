"""Any of our algorithms as a Flower Strategy, for Flower's own loop. Its sums are not masked."""

from collections.abc import Iterable

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from silofit_common.errors import RunError
from silofit_common.statistics.request import Fault
from silofit_common.statistics.training import Measure, MeasuringRequest
from silofit_common.wire.envelope import parts_of, request_parts
from silofit_common.wire.flower import content
from silofit_server.federation.federation import Federation
from silofit_server.federation.totals import Total, add
from silofit_server.rounds.algorithm import Algorithm, Round
from silofit_server.rounds.sampling import Sampler
from silofit_server.session.checkpoint import Training


class AlgorithmStrategy(Strategy):
    def __init__(self, algorithm: Algorithm, state: Training, federation: Federation) -> None:
        self.algorithm = algorithm
        self.state = state
        self.federation = federation
        self._sampler = Sampler(algorithm.analysis, federation.roster, state.shuffled)
        self._round: Round
        self._asked: MeasuringRequest

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        algorithm = self.algorithm
        state = self.state
        gradient = None
        [state.coefficients] = arrays.to_numpy_ndarrays()
        if algorithm.adapts:
            measure = Measure(**algorithm.measured(state), gradient=algorithm.wants_gradient)
            total = self.federation.ask(measure)
            loss = float(total["loss"] / total["rows"]) + state.penalty.value(state.coefficients)
            algorithm.observe(state, loss)
            algorithm.follow_scale(state, measure, total.sums)
            state.last_loss = loss
            gradient = total["gradient"] / total["rows"] if algorithm.wants_gradient else None
        picked = self._sampler.draw(server_round).picked
        self._round = Round(number=server_round, gradient=gradient)
        algorithm.prepare(state, self._round, self.federation)
        self._asked = algorithm.request(state, self._round)
        nodes = self.federation.courier.present()
        return [Message(content(request_parts(self._asked)), nodes[site], self._asked.route) for site in picked]

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> tuple[ArrayRecord, MetricRecord]:
        """The loss is that of the coefficients that the round began with."""
        names = {node: site for site, node in self.federation.courier.present().items()}
        by_site = {names[reply.metadata.src_node_id]: parts_of(reply) for reply in replies if reply.has_content()}
        answers = list(by_site.values())
        faults = [Fault.unpack(parts["fault"]).text for parts in answers if "fault" in parts]
        if faults or not answers:
            raise RunError(f"Round {server_round} failed at a site: {faults[0] if faults else 'none answered'}.")
        vectors = [np.frombuffer(parts["sums"][0], "<f8") for parts in answers]
        sums = self._asked.split(add(vectors))
        total = Total(sums, dict.fromkeys(by_site), each=map(self._asked.split, vectors))
        coefficients = self.algorithm.step(self.state, self._round, total)
        if not self.algorithm.adapts:
            self.algorithm.follow_scale(self.state, self._asked, sums)
        return ArrayRecord([coefficients]), MetricRecord({"loss": float(sums["loss"] / sums["rows"])})

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return []

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> None:
        return None

    def summary(self) -> None:
        """Flower's loop logs the rest."""
