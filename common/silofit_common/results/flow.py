"""The flow table: how many of each site's rows were read, left out for each cause, and used."""

from silofit_common.results.model import ModelFile
from silofit_common.results.sites import SiteRecord

HIDDEN = "suppressed"


def flow_table(model: ModelFile) -> tuple[list[str], list[list[str]]]:
    """A row may have several causes. Where a count is suppressed, so are the totals that would give it back."""
    if model.privacy:
        return ["site", "used, with noise"], [["(all)", str(model.privacy.rows)]]
    counts = {name: _counts(site) for name, site in model.sites.items()}
    steps = sorted(
        dict.fromkeys(step for each in counts.values() for step in each), key=lambda s: _ORDER.index(s.split()[0])
    )
    lines = {name: [each.get(step, 0) for step in steps] for name, each in counts.items()}
    if len(lines) > 1 and not model.joined:
        columns = zip(*lines.values(), strict=True)
        lines["(all)"] = [None if None in column else sum(filter(None, column)) for column in columns]
    cells = [[name, *(HIDDEN if count is None else str(count) for count in line)] for name, line in lines.items()]
    return ["site", *steps], cells


_ORDER = ["read", "excluded", "missing", "undefined", "unmatched", "dropped", "held", "used"]


def _counts(site: SiteRecord) -> dict[str, int | None]:
    causes = {"excluded": site.excluded, "unmatched": site.unmatched}
    causes |= {f"missing {name}": count for name, count in site.missing.items()}
    causes |= {f"undefined {name}": count for name, count in site.undefined.items()}
    shown: dict[str, int | None] = {
        step: count if count >= site.least else None for step, count in causes.items() if count
    }
    shown |= dict.fromkeys(step for step in site.suppressed if not step.startswith("filled"))
    whole = None not in shown.values() and not site.suppressed
    totals = {"read": site.excluded + site.dropped + site.held_out + site.rows, "dropped": site.dropped}
    held_out = {"held out": site.held_out} if site.held_out else {}
    return {step: n if whole else None for step, n in totals.items()} | shown | held_out | {"used": site.rows}
