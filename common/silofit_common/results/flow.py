"""The flow table: how many of each site's rows were read, left out for each cause, and used."""

from silofit_common.results.model import ModelFile
from silofit_common.results.sites import HIDDEN, SiteRecord
from silofit_common.text_table import TextTable


def flow_table(model: ModelFile) -> TextTable:
    """Return the rows that each site left out, by cause. A row may have several. A small count shows only as small."""
    if model.privacy:
        return TextTable(["site", "used, with noise"], [["(all)", str(model.privacy.rows)]])
    counts = {name: _counts(site) for name, site in model.sites.items()}
    named = dict.fromkeys([*(step for each in counts.values() for step in each), *model.flow])
    steps = sorted(named, key=lambda step: _ORDER.index(step.split()[0]))
    lines = [[name, *(_own_cell(model.sites[name], each, step) for step in steps)] for name, each in counts.items()]
    if len(lines) > 1 and not model.joined:
        totals = _totals(model, list(counts.values()))
        lines.append(["(all)", *(totals.get(step, totals["other"]) for step in steps)])
    return TextTable(["site", *steps], lines)


def _own_cell(site: SiteRecord, counts: dict[str, int], step: str) -> str:
    if step in ("used", "held out") and not site.hides_rows:
        return str(counts.get(step, 0))
    if site.withdrawn or (site.suppressed and step in (*site.suppressed, "read", "dropped")):
        return HIDDEN
    count = counts.get(step, 0)
    if site.least > 1 and (step == "read" or (step == "dropped" and count)):
        return f"about {count}"
    return f"<{site.least}" if count < site.least and site.least > 1 else str(count)


def _totals(model: ModelFile, counts: list[dict[str, int]]) -> dict[str, str]:
    """Return the text of each step's total over the sites. "other" is for a step that has no total of its own."""
    sums = {step: sum(each.get(step, 0) for each in counts) for step in {step for each in counts for step in each}}
    sums["used"] = model.rows
    few = max(site.least for site in model.sites.values())
    if few < 2:
        return {step: str(total) for step, total in sums.items()} | {"other": "0"}
    totals: dict[str, str] = {step: str(sums[step]) for step in ("used", "held out") if step in sums}
    if "held out" in sums and any(site.hides_rows for site in model.sites.values()):
        return {"used": totals["used"], "other": HIDDEN}
    if not model.secure or any(site.suppressed for site in model.sites.values()):
        return totals | {"other": HIDDEN}
    read = sums["used"] + sums.get("held out", 0) + model.flow.get("excluded", 0) + model.flow.get("dropped", 0)
    is_exact = "dropped" in model.flow and ("excluded" in model.flow or not model.options.where)
    totals["read"] = str(read) if is_exact else f"about {read}"
    return totals | {step: str(total) for step, total in model.flow.items()} | {"other": f"<{few}"}


_ORDER = ["read", "excluded", "missing", "undefined", "unmatched", "dropped", "held", "used"]


def _counts(site: SiteRecord) -> dict[str, int]:
    causes = {"excluded": site.excluded, "unmatched": site.unmatched, "held out": site.held_out}
    causes |= {f"missing {name}": count for name, count in site.missing.items()}
    causes |= {f"undefined {name}": count for name, count in site.undefined.items()}
    kept_back = dict.fromkeys((step for step in site.suppressed if not step.startswith("filled")), 0)
    read = site.excluded + site.dropped + site.held_out + site.rows
    return (
        {"read": read, "dropped": site.dropped, "used": site.rows}
        | kept_back
        | {step: count for step, count in causes.items() if count}
    )
