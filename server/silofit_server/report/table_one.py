"""A description as the first table of a paper."""

from collections.abc import Sequence

from silofit_common.names import joined_by_and, key
from silofit_common.results.description import ALL, ROWS_VARIABLE, Description
from silofit_common.text_table import TextTable
from silofit_server.report.paper import SUPPRESSED, fixed, label_of, sites_in, who_is_in


def description_table(caption: str, description: Description) -> TextTable:
    values = {line[:4]: line.value for line in description.lines}
    groups = list(dict.fromkeys(line.group for line in description.lines))
    compared = any(line.statistic == "smd" for line in description.lines)
    lines = []

    def add(label: str, variable: str, level: str, statistics: Sequence[str], form: str, smd: bool = False) -> None:
        cells = []
        for group in groups:
            found = [value for each in statistics if (value := values.get((group, variable, level, each))) is not None]
            size = values.get((ALL, variable, "", "sd")) or values.get((group, variable, "", "sd")) or 1.0
            texts = fixed(found, size, 3) if statistics[:1] in (["mean"], ["median"]) else found
            cells.append(form.format(*texts) if len(found) == len(statistics) else SUPPRESSED)
        if compared:
            apart = values.get((ALL, variable, "", "smd")) if smd else None
            cells.append("" if apart is None else f"{apart:.3f}")
        lines.append([label, *cells])

    add("Rows", ROWS_VARIABLE, "", ["n"], "{:,.0f}")
    for name in list(dict.fromkeys(line.variable for line in description.lines))[1:]:
        label = label_of(description, name)
        if (ALL, name, "", "mean") in values:
            add(f"{label}, mean (SD)", name, "", ["mean", "sd"], "{} ({})", smd=True)
            if not description.balance:
                add("  median [Q1, Q3]", name, "", ["median", "q1", "q3"], "{} [{}, {}]")
        else:
            add(f"{label}, n (%)", name, "", [], "", smd=True)
            for level in dict.fromkeys(
                line.level for line in description.lines if line.variable == name and line.level
            ):
                add(f"  {level}", name, level, ["n", "percent"], "{:,.0f} ({:.1f})")
        if values[ALL, name, "", "missing"] != 0:
            add("  missing", name, "", ["missing"], "{:,.0f}")
    by = description.options.by
    notes = [who_is_in(description), *description.caveats]
    is_by_site = key(by or "") == "site"
    if is_by_site and (kept_back := [site for site in sites_in(description) if site not in groups]):
        notes.insert(1, f"There is no column for {joined_by_and(kept_back)}, whose own figures are kept back.")
    if any(SUPPRESSED in line for line in lines):
        notes.append(f"{SUPPRESSED} is suppressed, or has no rows.")
    if description.privacy:
        notes.append(f"Every figure has noise. {description.privacy.in_words()}")
    headings = [
        "",
        "All",
        *(group if is_by_site else f"{label_of(description, str(by))} = {group}" for group in groups[1:]),
    ]
    if compared:
        notes.append("SMD is the absolute standardised difference, averaged over the pairs of groups.")
        headings.append("SMD")
    return TextTable(headings, lines, caption, " ".join(notes))
