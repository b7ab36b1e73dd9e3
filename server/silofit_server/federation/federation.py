"""Asking until enough sites have answered. Strategies see only the Total, whether or not it was masked."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from silofit_common.console import Say, one_line
from silofit_common.crypto.ring import ring_of
from silofit_common.design.blur import Protection
from silofit_common.errors import DivergenceError, InputError, RunError
from silofit_common.limits import MAX_MESSAGE_BYTES
from silofit_common.names import counted, listing
from silofit_common.statistics.noisy import Noisy
from silofit_common.statistics.request import Fault, Request
from silofit_common.statistics.screening import Reason, Screen, Screened, Weigh
from silofit_common.statistics.survey import Finish
from silofit_server.federation.courier import Courier, Faults
from silofit_server.federation.masking import HalfOpenError, sum_under_masks
from silofit_server.federation.screening import Asking, Verdicts, amended, screened, with_figures_kept_back
from silofit_server.federation.totals import Ask, Total, sum_in_clear

REMIND_SECONDS = 30.0
MOST_STALE_ANSWERS = 5
MOST_DOUBTS = 5
MOST_REPORTS_OF_A_SITE = 5
CHANGED = "This site's data has changed since the survey, so it is left out. Restore the file, and start it again."
_ABSENT = Fault(kind="lost", text="it is not connected")
Attempt = Callable[[Sequence[str]], tuple[Total | None, Faults]]


@dataclass(frozen=True)
class Stage:
    """Where the run is, for messages."""

    name: str
    trains: bool = False  # so a result that is not finite means that training has diverged

    def __str__(self) -> str:
        return self.name


class RefusalError(InputError):
    def __init__(self, faults: Faults) -> None:
        self.reasons = describe(
            {site: Fault(kind="refused", text=f"refused, by {f.text}") for site, f in faults.items()}
        )
        super().__init__(self.reasons)
        self.faults = faults
        self.sites = list(faults)


class VerdictError(InputError):
    """All the reasons of a screening at once. Sites that have the same reason share a line."""

    def __init__(self, reasons: Mapping[str, Sequence[Reason]], opening: str = "", closing: str = "") -> None:
        sites: dict[str, dict[str, None]] = {}
        analyses: dict[str, dict[str, None]] = {}
        for site, own in reasons.items():
            for reason in own:
                sites.setdefault(reason.text, {})[f"'{site}'"] = None
                analyses.setdefault(reason.text, {}).update({f"'{name}'": None for name in reason.analyses if name})
        lines = [
            f"{'Site' if len(names) == 1 else 'Each of the sites'} {listing(names)}"
            f"{f', in {listing(analyses[text])}' if analyses[text] else ''}: refused, by {one_line(text)}."
            for text, names in sites.items()
        ]
        super().__init__("\n  ".join(filter(None, [opening, *lines, closing])))


def why_the_floor(reasons: Mapping[str, Sequence[Reason]], protections: Mapping[str, Protection]) -> str:
    """Return why the analyses need secret weights, if some are refused for want of people to bear them."""
    names = [name for own in reasons.values() for each in own if each.text.startswith("blur") for name in each.analyses]
    if not (causes := [why for name in names for why in protections.get(name, Protection()).why_blurred]):
        return "An imputation's sums have secret weights. Without it, such a group may pass." if names else ""
    return (
        f"That analysis must be blurred, since {causes[0]}. If the custodians accept the risk, each can instead "
        "approve the study with `silofit approve --exact REASON`."
    )


class ProtectionError(RunError):
    """A late screening has found that the analysis must start over, with this protection."""

    def __init__(self, protection: Protection) -> None:
        super().__init__("The sites could not agree on how to blur this analysis.")
        self.protection = protection


class _DoubtError(Exception):
    """Some site can answer only if the other sites' rows are shown to hide its own."""

    def __init__(self, group: Sequence[str], weightings: int) -> None:
        self.group = group
        self.weightings = weightings


class AbsenceError(RunError):
    """Sites stayed away for longer than the server waits."""


class ChangedError(InputError):
    """Every analysis of a study must see the same rows."""

    def __init__(self, sites: Sequence[str]) -> None:
        super().__init__(
            f"The data of {listing(sites)} has changed since the study began, so its results would not fit together. "
            "Have the earlier data served again, and use --resume. Or run the study anew in another --out."
        )


class ForgottenError(RunError):
    """A party of a vertical run restarted, and with that lost the run's secret."""


def describe(faults: Faults) -> str:
    """Return each fault once, with the sites that have it."""
    sites: dict[str, list[str]] = {}
    for site, fault in faults.items():
        sites.setdefault(fault.text, []).append(f"'{site}'")
    sentences = (
        f"{'Site' if len(names) == 1 else 'Each of the sites'} {listing(names)}: {text}"
        for text, names in sites.items()
    )
    return " ".join(each if each.endswith((".", "?")) else each + "." for each in sentences)


class Federation:
    def __init__(self, courier: Courier, wait: float, say: Say) -> None:
        self.courier = courier
        self._wait = wait or float("inf")
        self._say = say
        self.roster: list[str] = []
        self.secure = False
        self.smallest_group = 1
        self.stage = Stage("the survey")
        self.has_summed = False
        self.needs_every_site = False  # a small site is hidden among all the others
        self.analysis = ""  # its name in the study
        self.protection = Protection()
        self._reports: Counter[str] = Counter()
        self._away: set[str] = set()

    def gather(self, count: int, names: Sequence[str] = (), patience: float | None = None) -> list[str]:
        """Wait for the named sites, or else for any `count`, and shut the door on others.

        With `patience`, go on after that many seconds without those who are absent.
        """
        started = shown_at = time.monotonic()
        wanted = set(names)
        shown = ""
        while len(here := [site for site in self.courier.present() if not names or site in wanted]) < count:
            absent = listing(site for site in names if site not in here) or counted(count - len(here), "more site")
            state = absent + (f" (here: {listing(sorted(here))})" if here and not names else "")
            now = time.monotonic()
            if patience is not None and now - started > min(patience, self._wait):
                break
            if now - started > self._wait:
                raise AbsenceError(f"Gave up after {self._wait:g} s of waiting for {state}.")
            if now - shown_at > (REMIND_SECONDS if state == shown else 2.0):
                shown = state
                shown_at = now
                self._say(f"Waiting for {state}.")
            time.sleep(self.courier.grid.poll_seconds)
        if len(here) > count:
            raise InputError(
                f"{counted(len(here), 'site')} are connected, and the run is for {count}: {listing(sorted(here), 50)}. "
                "Name those that belong, with --site NAME for each."
            )
        self.roster = sorted(names or here)
        self.courier.grid.fix_roster(self.roster)
        return self.roster

    def ask(
        self,
        request: Request,
        sites: Sequence[str] | None = None,
        need: int | None = None,
        standby: Iterable[str] = (),
        before: Callable[[Sequence[str]], None] = lambda group: None,
    ) -> Total:
        """Return the total over `sites`, or at least `need` of them. Those in `standby` step in to make that many.

        `standby` is read only when needed, and perhaps several times. `before` is told of each attempt.
        """
        sites = self.roster if sites is None else sites
        masked = self.secure and request.size > 0
        if request.size * (ring_of(request).slot_bytes if masked else 8) > MAX_MESSAGE_BYTES:
            raise InputError(
                f"An answer would be over the limit of {MAX_MESSAGE_BYTES >> 20} MiB. Use fewer terms or folds."
            )
        self.has_summed |= request.size > 0
        if need is None or (self.needs_every_site and len(sites) == len(self.roster)):
            need = len(sites)
        need = max(need, self.smallest_group if masked else 1)
        is_final = False
        weights = None
        weighed: list[str] = []  # the sites that the weights were totalled over

        def attempt(group: Sequence[str]) -> tuple[Total | None, Faults]:
            before(group)
            if not masked:
                return sum_in_clear(self.courier, request, group)
            return sum_under_masks(self.courier, request, group, weights if list(group) == weighed else None, is_final)

        for _ in range(MOST_DOUBTS):
            # A repeat with noise would give another total, so a late answer must not open the first.
            is_final = need >= len(sites) and standby == () and not isinstance(request, Noisy)
            try:
                return self._insist(attempt, sites, need, standby, masked)
            except _DoubtError as doubt:
                sites = doubt.group
                need = len(sites)
                standby = ()
                if doubt.weightings:
                    totals = self.ask(Weigh(request=request, weightings=doubt.weightings), sites)["totals"]
                    weighed = list(sites)
                    weights = tuple((total, squares, people) for total, squares, people in totals.tolist())
                else:
                    self.screen_late(request.to_screen, sites)
        raise RunError(f"The sites' doubts about {self.stage} could not be lifted.")

    def _asking(self, sites: Sequence[str]) -> Asking:
        """Return the sites of a screening. Its sums are masked, whether or not the run's are."""
        masked = Federation(self.courier, self._wait, self._say)
        masked.roster = list(sites)
        masked.secure = True
        masked.stage = Stage("the screening")
        return Asking(masked.roster, self.courier.keys, masked.ask, masked.ask_each)

    def screen(self, request_for: Callable[[Mapping[str, Protection]], Screen]) -> Verdicts:
        """Return the sites' verdict on a study, and the protections with which it passed."""
        with self.courier.grid.alone():  # a site's ledger must not change under a screening
            return screened(self._asking(self.roster), request_for, {})

    def screen_late(self, requests: Sequence[Request], sites: Sequence[str]) -> None:
        """Screen what was not known at the start, such as a spline's knots. Raises if a site refuses or needs blur."""
        analysis = Screened(name=self.analysis, requests=tuple(requests), pooled=self.secure, keep_back=tuple(sites))
        asking = self._asking(sites)
        with self.courier.grid.alone():
            verdict = with_figures_kept_back(asking, Screen(analyses=(analysis,), roster=tuple(sites), adds=True))
            if lifted := verdict.lifted:
                raise ProtectionError(amended({self.analysis: self.protection}, lifted, asking.marks)[self.analysis])
        if verdict.reasons:
            raise VerdictError(
                verdict.reasons, closing=why_the_floor(verdict.reasons, {self.analysis: self.protection})
            )
        self.needs_every_site |= verdict.relies_on_all

    def ask_each(self, requests: Mapping[str, Request]) -> Total:
        """Send each site a request of its own. All must answer, and only clear fields come back."""

        def attempt(group: Sequence[str]) -> tuple[Total, Faults]:
            replies, faults = self.courier.exchange(requests)
            return Total({}, {site: reply.clear for site, reply in replies.items()}), faults

        return self._insist(attempt, list(requests), len(requests), (), masked=False)

    def alone(self, party: str) -> Ask:
        """Return a way to ask one party, for the columns that only it has."""
        return lambda request: self._insist(
            lambda group: sum_in_clear(self.courier, request, group), [party], 1, (), False
        )

    def _insist(self, attempt: Attempt, sites: Sequence[str], need: int, standby: Iterable[str], masked: bool) -> Total:
        failed: Faults = {}  # asking again would get the same
        resting: Faults = {}  # asked again only if the rest are too few
        stale: Counter[str] = Counter()
        short_since = None
        while True:
            present = self.courier.present()
            resting |= {site: _ABSENT for site in sites if site not in present and site not in resting}
            group = [site for site in sites if site not in failed and site not in resting]
            if len(group) < need:
                spare = (site for site in standby if site in present and site not in failed and site not in resting)
                group += islice(spare, need - len(group))
            if len(group) < need:
                if len({*sites, *standby} - failed.keys()) < need:
                    raise self._failure(failed)
                short_since = self._keep_waiting(short_since, resting | failed)
                resting = {}
                continue
            try:
                total, faults = attempt(group)
            except HalfOpenError as error:
                total = None
                faults = error.faults
                sites = group
                need = len(group)
                standby = ()
            if refusals := {site: fault for site, fault in faults.items() if fault.kind == "refused"}:
                raise RefusalError(refusals)
            if doubts := [fault.weightings for fault in faults.values() if fault.kind == "doubt"]:
                raise _DoubtError(group, min(doubts))
            for site, fault in faults.items():
                stale[site] += fault.kind == "stale"
                if fault.kind in ("lost", "late", "passing"):
                    resting[site] = fault
                elif fault.kind == "stale" and not masked:
                    raise ForgottenError(describe({site: fault}))
                elif fault.kind != "stale" or stale[site] > MOST_STALE_ANSWERS:
                    failed[site] = fault
            if total is not None and len(total.clear) >= need:
                self._report(resting | failed, total)
                diverged = [site for site, fault in failed.items() if fault.kind == "diverged"]
                left_out = {site: fault.text for site, fault in (resting | failed).items()}
                return replace(total, diverged=diverged, left_out=left_out, is_rough=self.courier.is_rough)

    def _keep_waiting(self, since: float | None, missing: Faults) -> float:
        if since is None:
            self._say(f"Too few sites for {self.stage}, so the server waits. {describe(missing)}")
            since = time.monotonic()
        if time.monotonic() - since > self._wait:
            raise AbsenceError(
                f"Gave up on {self.stage} after {self._wait:g} s. {describe(missing)} Continue with --resume."
            )
        if any(fault.kind == "passing" for fault in missing.values()):  # so each pause is twice the last
            time.sleep(min(max(time.monotonic() - since, 0.5), REMIND_SECONDS))
        time.sleep(self.courier.grid.poll_seconds)
        return since

    def _failure(self, failed: Faults) -> Exception:
        kinds = {fault.kind for fault in failed.values()}
        if kinds == {"diverged"} and self.stage.trains:
            return DivergenceError(f"in {self.stage} the result from {listing(failed)} was not finite")
        if kinds == {"changed"}:
            return ChangedError(list(failed))
        if "input" in kinds:
            return InputError(describe(failed))
        return RunError(f"Too few sites could answer in {self.stage}. {describe(failed)}")

    def _report(self, left_out: Faults, total: Total) -> None:
        """Name those left out, but an absent site only once while it stays away, and no site without end."""
        self._away.difference_update(total.clear)
        for site, fault in left_out.items():
            if fault.kind == "changed":
                self._say(f"Site '{site}' is left out of {self.stage}: {fault.text}.")
                self.courier.exchange({site: Finish(status=2, message=CHANGED)})
            elif site not in self._away and self._reports[site] < MOST_REPORTS_OF_A_SITE:
                self._reports[site] += 1
                self._say(f"Site '{site}' is left out of {self.stage}: {fault.text}.")
            if fault.kind == "lost":
                self._away.add(site)
