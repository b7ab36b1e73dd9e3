"""Who trains in a round. That depends only on the sites' names, the seed, the round, and who has missed a turn."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from itertools import islice

from silofit_common.seeds import generator
from silofit_common.spec.analyses import RegressionByRounds


@dataclass
class Sampler:
    analysis: RegressionByRounds
    roster: list[str]
    shuffled: bool  # deal each site once before any repeats, instead of drawing anew
    deck: list[str] = field(default_factory=list)  # the sites whose turn is still to come in this cycle
    dealt: int = 0  # the last round that has been dealt from it
    _hand: list[str] = field(default_factory=list, init=False)

    def pick(self, number: int) -> list[str]:
        """Return max(⌊C·K⌋, 1) of the K sites in a random order, or as many as are there."""
        count = self.analysis.picked(len(self.roster))
        if not self.shuffled or count == len(self.roster):
            picked = list(islice(self._those_there(number), count))
        else:
            picked = self._deal(number, count)
        return picked or list(islice(self.order(number), 1))

    def put_back(self, heard: Collection[str]) -> None:
        """Give the sites of the last hand whose work did not count another turn, at the end of this cycle."""
        self.deck += [site for site in self._hand if site not in heard and site not in self.deck]

    def order(self, number: int) -> Iterator[str]:
        """Yield all the sites, in the round's own order."""
        places = generator(self.analysis.seed, "pick", number).permutation(len(self.roster))
        return (self.roster[place] for place in places)

    def is_there(self, site: str, number: int) -> bool:
        """Return whether --availability lets the site take part in this round."""
        share = self.analysis.availability
        return share is None or bool(generator(self.analysis.seed, "there", number, site).random() < share)

    def _those_there(self, number: int) -> Iterator[str]:
        return (site for site in self.order(number) if self.is_there(site, number))

    def _deal(self, number: int, count: int) -> list[str]:
        """Deal from the top of the deck. A site that is not there keeps its place."""
        if number < self.dealt:  # the rounds start over
            self.deck.clear()
            self.dealt = 0
        while self.dealt < number:  # a run whose checkpoint has no deck catches up
            self.dealt += 1
            hand = list(islice((site for site in self.deck if self.is_there(site, self.dealt)), count))
            for site in hand:
                self.deck.remove(site)
            if len(hand) < count:
                dealt = set(hand)
                more = list(
                    islice((site for site in self._those_there(self.dealt) if site not in dealt), count - len(hand))
                )
                waiting = {*self.deck, *more}
                self.deck += [site for site in self.order(self.dealt) if site not in waiting]
                hand += more
            self._hand = hand
        return self._hand


@dataclass(frozen=True)
class Standby:
    """The sites that were not picked, in the order in which they would step in. It is worked out only if needed."""

    sampler: Sampler
    number: int
    picked: list[str]
    among: Callable[[str], bool] = lambda site: True

    def __iter__(self) -> Iterator[str]:
        picked = set(self.picked)
        return (site for site in self.sampler.order(self.number) if site not in picked and self.among(site))
