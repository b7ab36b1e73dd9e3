"""`silofit audit`: an entry for each decision of the custodian, and for each analysis in the audit log."""

import json
import textwrap
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from silofit.deploy.studies import PastDecision, Studies, StudyRecord
from silofit_client.gate.chain import Chain
from silofit_common.console import one_line
from silofit_common.errors import InputError
from silofit_common.names import counted
from silofit_common.statistics.screening import Propose
from silofit_common.statistics.standing import AskForExport, AskForMark, Deliver
from silofit_common.statistics.survey import Finish

_BETWEEN_ANALYSES = (AskForMark.route, AskForExport.route, Deliver.route, Propose.route)
_FAREWELL = Finish.route
WIDTH = 80


@dataclass
class _Analysis:
    time: str
    name: str = ""
    job: dict[str, str] = field(default_factory=dict)
    study: str = ""
    is_blurred: bool = False
    masked: int = 0
    unmasked: int = 0
    clear: dict[str, None] = field(default_factory=dict)
    refusals: dict[str, None] = field(default_factory=dict)

    def add(self, entry: dict[str, Any]) -> None:
        options = entry.get("options", {})
        self.name = options.get("analysis", self.name)
        self.job = options.get("job", self.job)
        self.study = entry.get("study", self.study)
        self.is_blurred |= "draw" in entry.get("selection", {})
        self.masked += bool(entry.get("masked"))
        self.unmasked += entry["kind"].startswith("sums")
        if ("clear fields" in entry["kind"] or "sums" in entry["kind"]) and "decision" not in entry:
            self.clear |= dict.fromkeys(entry.get("clear", ()))
        if entry["kind"] == "refused":
            self.refusals[entry["sent"]] = None
        if entry.get("decision") == "refused":
            self.refusals[entry["reason"]] = None
        self.refusals |= dict.fromkeys(each["text"] for each in entry.get("refusals", ()))

    @property
    def is_empty(self) -> bool:
        return not (self.job or self.masked or self.unmasked or self.clear or self.refusals)

    def lines(self, records: dict[str, StudyRecord]) -> list[str]:
        """Return the analysis's entry in the audit. A resumed one does not state its options again."""
        unstated = "resumed" if self.masked or self.unmasked else "a study"
        asked = next(
            (self.job[key] for key in ("formula", "describe", "curves", "rates", "target") if key in self.job), unstated
        )
        counts = (self.masked, "masked sum"), (self.unmasked, "unmasked sum")
        sent = [counted(count, "blurred " * self.is_blurred + noun) for count, noun in counts if count]
        sent += [f"without a mask: {', '.join(self.clear)}"] if self.clear else []
        return [
            f"{self.name}: {asked}" if self.name else asked,
            self._approval(records.get(self.study)),
            f"sent: {'; '.join(sent) or 'nothing'}",
            f"refused: {'; '.join(self.refusals) or 'nothing'}",
        ]

    def _approval(self, record: StudyRecord | None) -> str:
        """Describe the approval that was in force then, whatever has been decided since."""
        before = [each for each in record.history if each.time <= self.time] if record else []
        if before:
            return f"{before[-1].state} as study {self.study} on {before[-1].time[:10]}"
        return f"study {self.study}, checked against --study" if self.study else "no approval was on record"


def _analyses_in(log: Path, breaks: Collection[int]) -> list[_Analysis]:
    """Split the log into analyses. Each ends with its farewell, or else where the next study is proposed.

    Analyses that ran side by side each had a lane. The screening before them has none, and counts with the first.
    """
    analyses: list[_Analysis] = []
    under_way: dict[int, _Analysis] = {}  # by lane
    for number, text in enumerate(log.read_bytes().splitlines(), 1):
        try:
            entry = json.loads(text)
            lane = entry.get("lane", 0)
            if entry["request"] in _BETWEEN_ANALYSES:
                if not entry.get("office"):  # those are answered while a study runs
                    under_way.clear()
                if entry.get("decision") == "refused" or entry["kind"] == "refused":
                    analyses.append(_Analysis(entry["time"]))
                    analyses[-1].add(entry)
                continue
            if lane not in under_way and 0 in under_way:
                under_way[lane] = under_way.pop(0)
            if lane not in under_way:
                under_way[lane] = _Analysis(entry["time"])
                analyses.append(under_way[lane])
            under_way[lane].add(entry)
            if entry["request"] == _FAREWELL:
                del under_way[lane]
        except (ValueError, KeyError, TypeError, AttributeError):
            if number not in breaks:
                raise InputError(f"{log}, line {number}: this is no line of an audit log.") from None
    return [each for each in analyses if not each.is_empty]


def _decision_line(record: StudyRecord, decision: PastDecision) -> str:
    title = f", '{record.title}'" if record.title else ""
    until = f", until {decision.until}" if decision.until and decision.state == "approved" else ""
    reason = f": {decision.reason}" if decision.reason else ""
    exact = f", for exact answers: {decision.exact}" if decision.exact else ""
    return f"The account {decision.by} {decision.state} study {record.id}{title}{until}{reason}{exact}"


def _wrapped(text: str, indent: str) -> list[str]:
    return textwrap.wrap(one_line(text), WIDTH, initial_indent=indent, subsequent_indent="    ", break_on_hyphens=False)


def audit_lines(log: Path, studies: Studies, chain: Chain) -> list[str]:
    records = {each.id: each for each in studies.all()}
    entries = [(each.time, [_decision_line(record, each)]) for record in records.values() for each in record.history]
    entries += [(each.time, each.lines(records)) for each in _analyses_in(log, chain.breaks)]
    lines = []
    for time, (heading, *details) in sorted(entries, key=lambda entry: entry[0]):
        lines += _wrapped(f"{time[:16].replace('T', ' ')} UTC | {heading}", "")
        lines += (line for each in details for line in _wrapped(each, "  "))
    return lines


def chain_in_words(chain: Chain) -> str:
    if not chain.last_hash:
        return "The log is from before silofit kept a hash chain, so it cannot be verified."
    return f"The hash chain of the log's {counted(chain.lines, 'line')} is whole. Its last hash is\n  {chain.last_hash}"
