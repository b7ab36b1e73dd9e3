"""Who trains in a round. That depends only on the sites' names, the seed and the round."""

from dataclasses import dataclass

from silofit_common.job import Job
from silofit_common.seeds import generator


@dataclass(frozen=True)
class Draw:
    picked: list[str]
    standby: list[str]  # in the order in which they would step in
    stragglers: dict[str, int]  # simulated as slow, with the epochs that each will finish


def draw(job: Job, roster: list[str], number: int, slow_share: float = 0.0, keep_slow: bool = True) -> Draw:
    order = [roster[index] for index in generator(job.seed, "pick", number).permutation(len(roster))]
    picked, slow = order[: job.picked(len(roster))], {}
    if slow_share:
        random = generator(job.seed, "stragglers", number)
        slow = {
            site: int(random.integers(1, max(job.local_epochs, 2)))
            for site in picked[: round(slow_share * len(picked))]
        }
    if not keep_slow:  # one site always remains
        picked, slow = [site for site in picked if site not in slow] or picked[:1], {}
    return Draw(sorted(picked), [site for site in order if site not in picked], slow)
