"""Signs in the sites' declarations that their files do not mean the same."""

import re
from collections import Counter
from collections.abc import Mapping
from unicodedata import normalize

from silofit_common.console import Say
from silofit_common.design.selection import Selection
from silofit_common.names import key, level_key, listing
from silofit_common.spec.analyses import Analysis
from silofit_common.statistics.survey import Declaration

FEWEST_MEASUREMENTS = 12  # fewer, such as the doses of a trial, are likely meant as levels
_WITH_UNIT = re.compile(r"[-+]?\d[\d.,]*\s?((?:[^\W\d_]|[°/])[\w°/²³.]*)")


def unmatched_everywhere(declared: Mapping[str, Declaration]) -> list[str]:
    return sorted(set.intersection(*(set(each.unmatched_codes) for each in declared.values())))


def report_disagreements(
    analysis: Analysis, selection: Selection, declared: Mapping[str, Declaration], note: Say
) -> None:
    proviso = ", or too few for the sites to say" if any(each.min_count > 1 for each in declared.values()) else ""
    for code in analysis.cleaning.na:
        if all(code in each.unmatched_codes for each in declared.values()):
            note(f"--na {code} matches no cell{proviso}. It takes one value, not a range or a condition.")
    for text in (each for each in unmatched_everywhere(declared) if each not in analysis.cleaning.na):
        note(
            f"Warning: {text} {'matches' if text.startswith('--') else 'holds in'} no row at any site{proviso}. "
            "Check the spelling."
        )
    for column in (name for name in selection.categorical if name not in selection.trees):
        if merging := [f"'{site}'" for site, each in declared.items() if column in each.merged]:
            note(
                f"In column '{column}', spellings that differ only in letter case are merged into one level at "
                f"{listing(merging)}. To keep them apart, give --keep-case {column}."
            )
        alike: dict[str, dict[str, str]] = {}
        for level in (level for each in declared.values() for level in each.levels.get(column, ())):
            alike.setdefault(key(normalize("NFKC", level)).rstrip(".,;:"), {})[level_key(level)] = level
        for first, second, *_ in (sorted(each.values()) for each in alike.values() if len(each) > 1):
            note(f"Warning: '{first}' and '{second}' are two levels of '{column}'. To merge them, give --recode.")
        units = Counter(found[1] for level in alike if (found := _WITH_UNIT.fullmatch(level)))
        most = max(units.values(), default=0)
        if most >= max(FEWEST_MEASUREMENTS, 0.8 * len(alike)) and key(column) not in map(key, analysis.categorical):
            note(
                f"Warning: column '{column}' holds numbers with a unit, so it is read as a category of {len(alike)} "
                f"levels. Take the unit out of its cells, or give --categorical {column} if that is meant."
            )
