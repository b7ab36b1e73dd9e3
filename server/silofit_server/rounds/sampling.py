"""Who trains in a round. That depends only on the sites' names, the seed and the round."""

from dataclasses import dataclass, field

from silofit_common.seeds import generator
from silofit_common.spec.analyses import RegressionByRounds


@dataclass(frozen=True)
class Draw:
    picked: list[str]
    standby: list[str]  # in the order in which they would step in
    stragglers: dict[str, int]  # simulated as slow, with the epochs that each will finish


@dataclass
class Sampler:
    """Rounds must be asked for in rising order."""

    analysis: RegressionByRounds
    roster: list[str]
    shuffled: bool  # deal each site once before any repeats, instead of drawing anew
    _deck: list[str] = field(default_factory=list, init=False)
    _dealt: int = field(default=0, init=False)

    def _order(self, number: int) -> list[str]:
        return [
            self.roster[index] for index in generator(self.analysis.seed, "pick", number).permutation(len(self.roster))
        ]

    def _deal(self, number: int, count: int) -> list[str]:
        hand: list[str] = []
        while self._dealt < number:  # a resumed run catches up
            self._dealt += 1
            hand = self._deck[:count]
            self._deck = self._deck[count:]
            if len(hand) < count:
                fresh = self._order(self._dealt)
                more = [site for site in fresh if site not in hand][: count - len(hand)]
                hand = hand + more
                self._deck = [site for site in fresh if site not in more]
        return hand

    def draw(self, number: int, slow_share: float = 0.0, keep_slow: bool = True) -> Draw:
        analysis = self.analysis
        order = self._order(number)
        slow = {}
        count = analysis.picked(len(order))
        picked = self._deal(number, count) if self.shuffled and count < len(order) else order[:count]
        if slow_share:
            random = generator(analysis.seed, "stragglers", number)
            late = picked[: round(slow_share * count)]
            slow = {site: int(random.integers(1, max(analysis.local_epochs, 2))) for site in late}
        if not keep_slow:  # one site always remains
            picked = [site for site in picked if site not in slow] or picked[:1]
            slow = {}
        chosen = set(picked)
        return Draw(sorted(picked), [site for site in order if site not in chosen], slow)
