"""Which new uses of a site's rows would show somebody beside another answer, and so must be blurred.

Two answers can be subtracted only if people count in both with the same weights: both are exact, or both have the same
draw of the blur. So each draw has its own history, and the exact answers have theirs.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

from silofit_client.gate.ledger import LedgerEntry, OpenLedger, distinct_uses
from silofit_client.gate.vectors import SideBySide, named
from silofit_client.uses.parts import TableParts
from silofit_common.crypto.keys import derive
from silofit_common.errors import InputError
from silofit_common.names import listing
from silofit_common.statistics.request import FaultError
from silofit_common.statistics.screening import Reason


class History:
    """The new entries of one draw, beside the ledger's. `is_waived` if the custodian accepts what they might show."""

    def __init__(
        self, parts: TableParts, ledger: OpenLedger, new: Sequence[LedgerEntry], is_waived: bool, is_late: bool
    ) -> None:
        self._parts = parts
        self._secret = ledger.secret
        self.new = new
        self.is_waived = is_waived
        self._is_late = is_late
        stored = ledger.entries_of_draw(new[0].draw)
        self.released = {entry.identity for entry in stored if entry.released}
        asked = {entry.identity for entry in new}
        self._others = [entry for entry in stored if entry.identity not in asked and self._bears_on_them(entry)]

    def _bears_on_them(self, entry: LedgerEntry) -> bool:
        """Return false for matched rows while a new join has not matched its own. Its matched rows are judged later."""
        if entry.use is None:
            return True
        is_before_a_match = "matched" not in self._parts.site.memory and self.new[0].known_use.selection.id_column
        return entry.use.has_vectors and not (entry.use.selection.is_matched and is_before_a_match)

    def _is_a_repeat(self, entries: Iterable[LedgerEntry]) -> bool:
        return all(entry.identity in self.released for entry in entries if entry.known_use.has_vectors)

    @cached_property
    def is_only_repeated(self) -> bool:
        """Whether the site has answered all of it before, so that it can show nothing new beside the others."""
        return bool(self._others) and self._is_a_repeat(self.new)

    @cached_property
    def of_this_table(self) -> list[LedgerEntry]:
        return [entry for entry in self._others if self._is_of_this_table(entry)]

    @property
    def earlier(self) -> list[LedgerEntry]:
        """The other entries that the new ones are judged beside."""
        return [] if self.is_only_repeated else self.of_this_table

    def contents_of(self, entry: LedgerEntry) -> str:
        return derive(self._secret, "contents", self._parts.fingerprints(entry.known_use).contents).hex()

    def _is_of_this_table(self, entry: LedgerEntry) -> bool:
        if entry.use is None or (entry.use.selection.is_matched and "matched" not in self._parts.site.memory):
            return False
        try:
            return entry.digest == self._parts.fingerprints(entry.use).digest or entry.contents == self.contents_of(
                entry
            )
        except (FaultError, InputError):  # a column has gone, or is of another kind now
            return False

    def reasons(self) -> Iterator[Reason]:
        """Yield why some new uses cannot have this draw. Each set of rows is judged beside those that passed before."""
        if self.is_waived or self.is_only_repeated:
            return
        change = self._change()
        sets = sorted(self._sets_of_rows(), key=lambda each: not self._is_a_repeat(each))
        passed = [] if change else list(self.earlier)
        for entries in sets:
            why = (
                None if self._is_a_repeat(entries) else change or self._clash(entries, self.separable(entries, passed))
            )
            if why:
                is_within_a_draw = entries[0].draw and not (change or self.earlier)  # then one analysis must leave it
                yield needs_blur(entries[-1:] if is_within_a_draw else entries, why)
            else:
                passed += entries

    def separable(self, entries: Sequence[LedgerEntry], others: Sequence[LedgerEntry]) -> Sequence[LedgerEntry]:
        """Return the others, unless no fresh draw would part them from these: they are all of one blurred analysis."""
        is_one_analysis = len({each.analysis for each in (*entries, *others)}) == 1
        are_of_this_study = self._is_late or all(each.is_new for each in others)
        return () if entries[0].draw and is_one_analysis and are_of_this_study else others

    def reasons_about(self, relying: Iterable[str]) -> Iterator[Reason]:
        """Yield a reason if a site whose own rows do not hide everybody had no part in an earlier sum.

        Figures of this site alone are no such sum: the pooled test of leverage takes them in.
        """
        others = set(relying) - {self._parts.site.name}
        sums = [entry for entry in self.earlier if entry.released and not entry.known_use.is_seen_alone]
        for entry in () if self.is_waived else sums:
            if joining := sorted(others - set(entry.roster)):
                why = f"{listing(joining)} needs other sites to hide its people, and was in no sum of {named([entry])}"
                yield needs_blur([each for each in self.new if each.roster], why)
                return

    def _change(self) -> str | None:
        for entry in sorted(self._others, key=lambda entry: entry.time):
            if entry.released and not self._is_of_this_table(entry):
                return f"the table has changed since {named([entry])}, or cannot be shown to be the same"
            if absent := sorted({site for each in self.new for site in entry.relying if site not in each.roster}):
                return f"{named([entry])} hid people of {listing(absent)}, who are not in these sums"
        return None

    def _sets_of_rows(self) -> list[list[LedgerEntry]]:
        """Return the new entries by their rows at this site, models first. Each set of curves stands by itself."""
        sets: dict[object, list[LedgerEntry]] = {}
        for entry in sorted(self.new, key=lambda entry: entry.known_use.whole.turn):
            whole = entry.known_use.whole
            sets.setdefault((self._parts.fingerprints(whole).membership, whole.spans and whole.spans[0]), []).append(
                entry
            )
        return list(sets.values())

    def _clash(self, entries: Sequence[LedgerEntry], passed: Sequence[LedgerEntry]) -> str | None:
        if curves := [other for other in passed if any(self._have_other_spans(each, other) for each in entries)]:
            return (
                f"the same people's follow-up is cut at other times in {named(curves)}, and comparing the two could "
                "show who left when"
            )
        rows = self._parts.fingerprints(entries[0].known_use).membership
        others = [entry for entry in passed if self._parts.fingerprints(entry.known_use).membership != rows]
        if not others or not entries[0].known_use.whole.can_be_blurred:
            return None
        together = SideBySide(self._parts, [*entries, *passed])
        if not together.leverages.standouts:
            return None
        involved = together.entries_in(together.shares_of(together.leverages.standouts[0]))
        culprits = [entry for entry in others if any(entry is each for each in involved)] or others
        return f"its rows differ from those of {named(culprits)}, and comparing the two could show a person"

    def _have_other_spans(self, one: LedgerEntry, other: LedgerEntry) -> bool:
        ours, theirs = one.known_use.spans, other.known_use.spans
        if not (ours and theirs):
            return False
        have_one_grid = ours[1] == theirs[1] or not (ours[1] and theirs[1])
        if ours[0] == theirs[0] and have_one_grid and one.roster == other.roster:
            return False
        uses = distinct_uses([one, other])
        return any((part.used[uses[0].key].mask & part.used[uses[-1].key].mask).any() for part in self._parts.of(uses))


def needs_blur(entries: Sequence[LedgerEntry], why: str) -> Reason:
    analyses = tuple(dict.fromkeys(entry.analysis for entry in entries))
    if all(entry.known_use.whole.can_be_blurred for entry in entries):
        return Reason(analyses=analyses, text=why, lifted_by="blur")
    cure = "Serve the earlier table and filter, or have the custodian approve it with `silofit approve --exact REASON`"
    return Reason(analyses=analyses, text=f"ledger: {why}, and a vertical or transfer run cannot be blurred. {cure}")
