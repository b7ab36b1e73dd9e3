"""Which analyses of a study can run side by side."""

from silofit_common.spec.linking import source_of
from silofit_common.spec.study import Study


def turns_of(study: Study, lanes: int) -> list[list[str]]:
    """The analyses of each turn. One that rests on another has a later turn.

    One that trains by rounds shows its own progress, and one with noise must pay in order. Those run alone.
    """
    turns: list[list[str]] = []
    alone = {name for name, job in study.analyses.items() if job.analysis.noise or "rounds" not in job.unused}
    for name, job in study.analyses.items():
        source = source_of(job.options)
        first = next((place + 1 for place, names in enumerate(turns) if source in names), 0)
        with_room = (names for names in turns[first:] if len(names) < lanes and alone.isdisjoint([name, *names]))
        if (turn := next(with_room, None)) is None:
            turns.append(turn := [])
        turn.append(name)
    return turns
