"""The standard population of rates. The option's file is read where the study is written, and travels as text."""

import math
from collections.abc import Iterable, Mapping, Sequence

from silofit_common.errors import InputError
from silofit_common.names import as_number, listing, spell

Population = Mapping[float, float]  # the people from each time on, up to the next


def is_written_out(standard: str) -> bool:
    """Return whether the option holds the numbers themselves, as in 0=120,50=80, and not the name of a file."""
    return "=" in standard and all(
        as_number(each.strip()) is not None for pair in standard.split(",") for each in pair.split("=")
    )


def written_out(lines: Iterable[tuple[float, float]]) -> str:
    return ",".join(f"{start:.15g}={people:.15g}" for start, people in sorted(lines))


def population_in(standard: str) -> Population:
    pairs = [pair.split("=") for pair in standard.split(",")]
    if not is_written_out(standard) or any(len(pair) != 2 for pair in pairs):
        raise InputError("--standard is a file, or each band's start and population, as in 0=1200,50=800.")
    population = {float(start): float(people) for start, people in pairs}
    are_possible = all(0 <= each < math.inf for pair in population.items() for each in pair)
    if len(population) < len(pairs) or not are_possible or not any(population.values()):
        raise InputError("A standard population has one line for each start of a band, and no negative number.")
    return population


def check_standard_fits(population: Population, cuts: Sequence[float]) -> None:
    if lacking := [spell(cut) for cut in cuts if cut not in population]:
        raise InputError(
            f"A band starts at {listing(lacking)}, and no line of the standard population does. Leave out --bands, "
            f"or choose among its times: {listing(map(spell, sorted(population)), 40)}."
        )
