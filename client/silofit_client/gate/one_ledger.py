"""A site has one ledger, however it is started. A new and empty one would forget what the site has released."""

from contextlib import suppress
from pathlib import Path

from silofit_client.gate.chain import AUDIT_FILE
from silofit_client.gate.policy import LEDGER_FILE
from silofit_common.crypto.keys import derive
from silofit_common.errors import InputError
from silofit_common.files import read_text, write_atomically

NOTE_FILE = "ledger.txt"  # in the kit: a mark of its ledger, and where that was when the site first answered


def has_guarded_answers(audit: Path) -> bool:
    """Return whether the log shows an answer about some rows, which the ledger must then know of."""
    if not audit.exists():
        return False
    with audit.open("rb") as log:
        return any(b'"fingerprint": ' in line for line in log)


def check_may_begin(ledger: Path, audit: Path | None, kit: Path | None) -> None:
    """Refuse to make a new ledger beside evidence of earlier answers."""
    if audit and has_guarded_answers(audit):
        also = f" and {kit / NOTE_FILE}" if kit and (kit / NOTE_FILE).exists() else ""
        raise InputError(
            f"The ledger {ledger} is missing or empty, but {audit} shows earlier answers. Without it "
            "the site cannot know what it has released, so it answers nothing. Restore it from a backup. Only "
            f"to start anew on other people's rows, move {audit.name}{also} aside."
        )
    if kit and (kit / NOTE_FILE).exists():
        raise _another_ledger(ledger, _noted(kit)[1], kit / NOTE_FILE)
    if kit and has_guarded_answers(kit / AUDIT_FILE):
        raise _another_ledger(ledger, str((kit / LEDGER_FILE).absolute()), kit / AUDIT_FILE)


def check_is_the_kits(ledger: Path, secret: bytes, kit: Path) -> None:
    if (kit / NOTE_FILE).exists() and _noted(kit)[0] != _mark(secret):
        raise _another_ledger(ledger, _noted(kit)[1], kit / NOTE_FILE)


def note_in_the_kit(ledger: Path, secret: bytes, kit: Path) -> None:
    if not (kit / NOTE_FILE).exists():
        with suppress(OSError):  # a kit may be read-only
            write_atomically(kit / NOTE_FILE, f"{_mark(secret)}\n{ledger}\n".encode())


def _mark(secret: bytes) -> str:
    return derive(secret, "which ledger").hex()[:16]


def _noted(kit: Path) -> tuple[str, str]:
    mark, _, place = read_text(kit / NOTE_FILE).strip().partition("\n")
    return mark, place


def _another_ledger(ledger: Path, earlier: str, evidence: Path) -> InputError:
    return InputError(
        f"This site has answered with the ledger {earlier}, and {ledger} is missing, empty or another one. Without its "
        "own the site cannot know what it has released, so it answers nothing. Move that ledger to "
        f"{ledger}, and leave no copy in use. A second table, of other people, needs a kit of its own. Only to start "
        f"anew on other people's rows, move {evidence} aside, with the old audit log."
    )
