"""What a client makes sure of before it dials, and what it watches while it serves."""

import threading
import time
from pathlib import Path

from silofit.study_files import read_study
from silofit_client.gate.gate import Gate
from silofit_common.console import say
from silofit_common.crypto.kit import Kit, expiry_warning
from silofit_common.design.selection import Cleaning
from silofit_common.errors import SilofitError, can_pass
from silofit_common.fields import by_column
from silofit_common.names import counted
from silofit_common.pauses import GrowingPause
from silofit_common.statistics.request import local_faults

SECONDS_IN_A_DAY = 24 * 3600


def await_readiness(gate: Gate, study: Path | None) -> None:
    """Raise what keeps the site from serving. One that keeps serving waits for a fault that can pass."""
    pause = GrowingPause()
    while True:
        try:
            _check(gate, study)
            return
        except (SilofitError, OSError) as error:
            if not (gate.site.stays and can_pass(error)):
                raise
            seconds = pause.begin()
            say(f"{str(error).rstrip('.')}. Trying again in {seconds:g} s.")
        gate.site.forget()
        time.sleep(seconds)


def _check(gate: Gate, study: Path | None) -> None:
    site = gate.site
    for column, codes in by_column(site.na).items():
        cells = sum(int(site.head()[column].holding(code).sum()) for code in codes)
        say(
            f"--na matches {counted(cells, 'cell')} of column "
            f"'{site.head()[column].name}'{' at its start' * site.is_large}."
        )
    site.source.clean(site.head(), Cleaning(), site.na)
    for doubt in gate.policy.doubts(site.head()):  # a file that cannot be read fails here, not after the wait
        say(doubt)
    approved = read_study(study).analyses.values() if study else ()
    if gate.policy.max_epsilon is not None or any(job.analysis.noise for job in approved):
        with local_faults(site.head().origin):  # now, since a fault in a run would be an answer without noise
            site.check_nothing_is_guessed(site.head().names)
    if gate.policy.guards and gate.policy.ledger:
        with gate.ledger.transaction():
            pass  # one that cannot be used fails here too
    gate.private.budget.entries()
    if gate.audit:
        gate.audit.parent.mkdir(parents=True, exist_ok=True)
        gate.audit.touch(0o600)


def warn_of_expiry(kit: Kit) -> None:
    """Say so now, and then once a day, if the certificate ends soon."""
    if warning := expiry_warning(kit.certificate):
        say(f"Warning: {warning}")
    tomorrow = threading.Timer(SECONDS_IN_A_DAY, warn_of_expiry, [kit])
    tomorrow.daemon = True
    tomorrow.start()
