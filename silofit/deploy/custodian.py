"""The two ways in which a site's custodian approves: by starting the client with a study, or by `silofit approve`."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from silofit.deploy.studies import MOST_WAITING, MOST_WAITING_IN_ALL, Facts, Studies, StudyRecord, id_of, study_in
from silofit.study_files import read_study
from silofit_client.gate.approval import Approval, Custodian
from silofit_client.gate.gate import Gate
from silofit_client.gate.policy import Policy
from silofit_client.settings import SiteSettings
from silofit_client.site import Site
from silofit_common.limits import SMALLEST_GROUP
from silofit_common.migrations.approvals import is_a_plain_sum
from silofit_common.names import listing
from silofit_common.spec.meaning import meaning_of
from silofit_common.spec.study import Study
from silofit_common.statistics.request import refusal
from silofit_common.statistics.screening import ApprovalState, Propose, StoredModel, stored_models

SECONDS_BEFORE_FILING = 3.0


class OneStudy(Custodian):
    """`--study FILE` approves that study for this process, which refuses any other at once."""

    def __init__(self, study: Study, site: Site) -> None:
        self._study = study
        self._site = site
        self._approval: Approval | None = None
        self._sites: tuple[str, ...] = ()  # of the first proposal

    def decide(self, proposal: Propose) -> ApprovalState:
        self._approval = None  # the table may have been read anew
        asked = study_in(proposal.analyses)
        approved = {meaning_of(job.analysis) for job in self._study.analyses.values()}
        others = [
            repr(name) if name else "this job"
            for name, job in asked.analyses.items()
            if meaning_of(job.analysis) not in approved
        ]
        models = stored_models(self._study)
        others += [f"the model '{name}'" for name, each in proposal.models.items() if models.get(name) != each]
        self._sites = self._sites or proposal.sites
        others += [f"the roster {listing(proposal.sites, 50)}"] * (set(proposal.sites) != set(self._sites))
        if not others:
            return ApprovalState(state="approved", study=id_of(self._study))
        reason = f"{listing(others)} {'is' if len(others) == 1 else 'are'} not in the study that the site approved"
        self._site.announce(f"Refused: {reason}.")
        return ApprovalState(state="refused", study=id_of(asked), reason=reason)

    def approvals(self) -> Sequence[Approval]:
        if self._approval is None:
            count = max(len(self._sites), SMALLEST_GROUP)  # nobody has shown the custodian a roster of one
            approval = _approval_of(self._study, self._site, count, stored_models(self._study))
            self._approval = replace(approval, sites=self._sites)
        return [self._approval]


class RecordedApprovals(Custodian):
    """A study that is not yet approved is filed, and waits."""

    def __init__(self, home: Path | None, site: Site, policy: Policy, option: str) -> None:
        """Keep the approvals in `home`. `option` is how `silofit approve` finds the same folder."""
        self._studies = Studies(home) if home else None
        self._site = site
        self._policy = policy
        self._option = option
        self._last = ""  # the study that was last proposed or used
        self._kept: tuple[object, Approval | None] | None = None  # its approval, with the stamp of its record

    def decide(self, proposal: Propose) -> ApprovalState:
        study = study_in(proposal.analyses, title=proposal.title, purpose=proposal.purpose, analyst=proposal.analyst)
        asked = StudyRecord.of(study).model_copy(update={"sites": proposal.sites, "models": proposal.models})
        if proposal.id:
            submitted = proposal.model_dump(include={"id", "version"})
            asked = asked.model_copy(update=submitted | {"fingerprint": asked.id})
        if self._studies is None:
            self._site.tell(
                "a study waits for approval. With no kit and no policy file there is nowhere to record one, so "
                "start the "
                "client again with --study FILE."
            )
            return ApprovalState(state="waiting", study=asked.id)
        record = self._record_for(asked, self._studies)
        self._last = record.id
        self._kept = None
        if record.state == "denied":
            return ApprovalState(
                state="refused", study=record.id, reason=f"its custodian denied the study: {record.reason}"[:1000]
            )
        if record.state == "waiting":
            self._site.tell(
                f"study {record.id} waits. To read and approve it: silofit approve {record.id} {self._option}"
            )
        return ApprovalState(state=record.state, study=record.id)

    def _record_for(self, asked: StudyRecord, studies: Studies) -> StudyRecord:
        """Return the study's record. An approval is for one export of the table, and may have an end."""
        from silofit.deploy.facts import is_of_this_table

        record = studies.get(asked.id)
        if record and (record.is_submitted or asked.is_submitted) and not record.asks_the_same_as(asked):
            raise refusal("approval", "another study has this id here")
        if record is None and (decided := self._decided_before(asked, studies)):
            studies.save(record := asked.with_the_decision_of(decided))
        if record is None:
            waiting = [each.analyst for each in studies.all() if each.state == "waiting"]
            if waiting.count(asked.analyst) >= MOST_WAITING or len(waiting) >= MOST_WAITING_IN_ALL:
                raise refusal("approval", "too many studies wait at this site already")
            record = asked
        elif record.state == "denied":
            return record
        if (record.sites, record.models) != (asked.sites, asked.models):
            changes: dict[str, object] = {"sites": asked.sites, "models": asked.models}
            if (new := record.what_is_new_in(asked)) or record.state == "waiting":
                changes |= {"state": "waiting", "reason": new, "facts": None}
            studies.save(record := record.model_copy(update=changes))
        if record.state == "waiting" and record.facts:
            return record
        study = record.study
        if record.state == "approved":
            if not record.is_in_force:
                record = record.model_copy(
                    update={"state": "waiting", "reason": f"Its approval ended on {record.until}."}
                )
            elif record.facts and not is_of_this_table(record.facts, study, self._site):
                record = record.model_copy(
                    update={"state": "waiting", "reason": "The table has changed since it was approved."}
                )
            elif record.facts and not is_a_plain_sum(record.facts.data):
                return record
        facts = self._facts_for(record, studies)
        stored = studies.get(record.id)
        if stored and stored.history != record.history:  # the custodian has decided meanwhile
            record = stored
        studies.save(record := record.model_copy(update={"facts": facts}))
        return record

    def _facts_for(self, record: StudyRecord, studies: Studies) -> Facts:
        """If they take long or cannot be had, the study is filed without them, so that its custodian can read it."""
        from silofit.deploy.facts import facts_of

        def file() -> None:
            with suppress(OSError):
                if studies.get(record.id) is None:
                    studies.save(record)

        timer = threading.Timer(SECONDS_BEFORE_FILING, file)
        timer.daemon = True
        timer.start()
        try:
            return facts_of(record.study, self._site, self._policy, record.sites)
        except Exception:
            file()
            raise
        finally:
            timer.cancel()
            timer.join()

    def _decided_before(self, asked: StudyRecord, studies: Studies) -> StudyRecord | None:
        """Find a decided study from which the submission differs only in its labels or its spelling."""
        if not asked.is_submitted:
            return None
        alike = [each for each in studies.all() if each.id == asked.fingerprint or each.asks_the_same_as(asked)]
        decided = (each for each in reversed(alike) if each.state != "waiting")
        return next((each for each in decided if each.state == "denied" or not each.what_is_new_in(asked)), None)

    def stamp(self) -> object:
        return self._studies and self._studies.stamp()

    def approvals(self) -> Iterator[Approval]:
        """Yield those in force. Only the one in use is kept in memory, however many there are."""
        if self._studies is None:
            return
        first = self._last
        if approval := self._approval(first, self._studies):
            yield approval
        for study in self._studies.newest_first():
            if study != first and (approval := self._approval(study, self._studies)):
                yield approval

    def _approval(self, study: str, studies: Studies) -> Approval | None:
        stamp = study, studies.stamp(study)
        if self._kept is None or self._kept[0] != stamp:
            record = studies.get(study)
            approval = None
            if record and self._is_for_this_table(record):
                approval = _approval_of(record.study, self._site, len(record.sites) or SMALLEST_GROUP, record.models)
                approval = replace(approval, study=record.id, sites=record.sites, exact=record.exact)
            self._last = study
            self._kept = stamp, approval
        return self._kept[1]

    def _is_for_this_table(self, record: StudyRecord) -> bool:
        from silofit.deploy.facts import is_of_this_table

        return (
            record.is_in_force and record.facts is not None and is_of_this_table(record.facts, record.study, self._site)
        )


def _approval_of(study: Study, site: Site, count: int, models: Mapping[str, StoredModel]) -> Approval:
    from silofit.deploy.approving import approval_of  # it loads the server's analyses, which a site needs only for this

    return approval_of(study, site, count, models)


def open_site(settings: SiteSettings) -> Gate:
    """Return the site's gate, with its custodian."""
    gate = settings.open()
    if settings.study:
        gate.custodian = OneStudy(read_study(settings.study), gate.site)
    elif gate.policy.require_approval:
        option = f"--policy {settings.policy}" if settings.policy else f"--kit {settings.kit}"
        gate.custodian = RecordedApprovals(settings.home, gate.site, gate.policy, option)
        gate.site.on_end = Studies(settings.home).drop_if_undecided if settings.home else None
    return gate
