"""`silofit audit`: the audit log, a line for each analysis."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from silofit.deploy.studies import Studies, StudyRecord
from silofit_common.errors import InputError
from silofit_common.files import read_text
from silofit_common.names import counted


@dataclass
class _Analysis:
    time: str
    name: str = ""
    job: dict[str, str] = field(default_factory=dict)
    study: str = ""
    masked: int = 0
    unmasked: int = 0
    clear: dict[str, None] = field(default_factory=dict)
    refusals: dict[str, None] = field(default_factory=dict)

    def add(self, entry: dict[str, Any]) -> None:
        options = entry.get("options", {})
        self.name = options.get("analysis", self.name)
        self.job = options.get("job", self.job)
        self.study = entry.get("study", self.study)
        self.masked += bool(entry.get("masked"))
        self.unmasked += entry["kind"].startswith("sums")
        if "clear fields" in entry["kind"] and "decision" not in entry:
            self.clear |= dict.fromkeys(entry.get("clear", ()))
        if entry["kind"] == "refused":
            self.refusals[entry["sent"]] = None
        if entry.get("decision") == "refused":
            self.refusals[entry["reason"]] = None
        self.refusals |= dict.fromkeys(each["text"] for each in entry.get("refusals", ()))

    def line(self, approvals: dict[str, StudyRecord]) -> str:
        asked = next(
            (self.job[key] for key in ("formula", "describe", "curves", "target") if key in self.job), "a study"
        )
        record = approvals.get(self.study)
        if record:
            approved = f"{record.state} as study {record.id}" + (f" on {record.decided[:10]}" if record.decided else "")
        else:
            approved = f"study {self.study}, checked against --study" if self.study else "no approval was on record"
        sent = [
            counted(count, noun)
            for count, noun in ((self.masked, "masked sum"), (self.unmasked, "unmasked sum"))
            if count
        ]
        sent += [f"in the clear: {', '.join(self.clear)}"] if self.clear else []
        return " | ".join(
            [
                self.time[:16].replace("T", " "),
                f"{self.name}: {asked}" if self.name else asked,
                approved,
                f"sent: {'; '.join(sent) or 'nothing'}",
                f"refused: {'; '.join(self.refusals) or 'nothing'}",
            ]
        )


def audit_lines(log: Path, studies: Studies) -> list[str]:
    """An analysis ends with its farewell. One that was cut off ends where the next study is proposed.

    Analyses that ran side by side each had a lane. The screening before them has none, and counts with the first.
    """
    analyses: list[_Analysis] = []
    under_way: dict[int, _Analysis] = {}  # by lane
    for number, text in enumerate(read_text(log).splitlines(), 1):
        try:
            entry = json.loads(text)
            lane = entry.get("lane", 0)
            if "decision" in entry and any(each.job for each in under_way.values()):
                under_way.clear()
            if lane not in under_way and 0 in under_way:
                under_way[lane] = under_way.pop(0)
            if lane not in under_way:
                under_way[lane] = _Analysis(entry["time"])
                analyses.append(under_way[lane])
            under_way[lane].add(entry)
            if entry["request"] == "query.finish":
                del under_way[lane]
        except (ValueError, KeyError, TypeError, AttributeError):
            raise InputError(f"{log}, line {number}: this is no line of an audit log.") from None
    approvals = {each.id: each for each in studies.all()}
    return [each.line(approvals) for each in analyses if each.job or each.refusals]
