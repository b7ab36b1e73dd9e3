"""The output folder: the checkpoint, the history, the report and the model."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import BaseModel, ValidationError

from silofit_common.errors import InputError
from silofit_common.files import FINISHED_FILES, refuse_finished_model, write_atomically
from silofit_common.formula.formula import parse_formula
from silofit_common.results.loading import load_result
from silofit_common.results.result import Result
from silofit_common.spec.job import Job
from silofit_common.spec.meaning import STAND_INS_FOR_A_DOT, formula_meaning
from silofit_common.spec.options import Options, flag
from silofit_server.session.checkpoint import Checkpoint, read_checkpoint

STUDY_FILE = "study.json"
PREVIOUS_MODEL = "model.previous.json"
RESULTS = (
    "report.html",
    "coefficients.csv",
    "vcov.csv",
    "flow.csv",
    "calibration.svg",
    "effect-[0-9]*.svg",
    "forest-[0-9]*.svg",
    "by_site.csv",
    "effects.csv",
    "subgroups.csv",
    "subgroups.svg",
    "periods.csv",
    "periods.svg",
    "univariable.csv",
    "flow.svg",
)
OTHER_RESULTS = (
    "description.json", "description.csv", "curves.json", "curves.csv", "curves.svg", "validation.json",
    "validation.csv", "validation*.svg", "balance.csv", "balance.svg", "rates.json", "rates.csv", "restricted_mean.csv",
    "decision_curve.csv",
)  # fmt: skip
# Rounds quicker than this share a checkpoint. A resumed run repeats them and gets the same bits.
CHECKPOINT_SECONDS = 0.1
USUAL_SAVE_SECONDS = 0.01  # a checkpoint that takes longer, as with thousands of sites, comes that much less often
LOCK_FILE = ".lock"


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other runs out of the folder. The system lets go when the process ends, so a crash leaves no stale lock."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"--out {folder} is a file, not a folder.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / LOCK_FILE, blocking=False, thread_local=False).acquire()
    except Timeout:
        raise InputError(
            f"{folder} is locked: another run is using it. Wait for that, or choose another --out."
        ) from None
    except OSError as error:
        raise InputError(f"Cannot write in {folder}: {error.strerror}.", can_pass=True) from None
    with lock:
        try:
            yield
        finally:
            with suppress(OSError):
                (folder / LOCK_FILE).unlink()


class _Line(BaseModel):
    round: int
    sites: list[str]
    loss: float | None
    left_out: dict[str, str] = {}


class Store:
    """It locks its folder until it is closed. With no folder, the history stays in memory and nothing is written."""

    def __init__(self, folder: Path | None, job: Job, resume: bool = False, overwrite: bool = False) -> None:
        self.folder = folder
        self.job = job
        self.checkpoint = Checkpoint(job=job.options)
        self.resumed = False
        self._entries: list[dict[str, Any]] = []
        self._next_save, self._wrote = 0.0, False
        self.repairs: list[str] = []  # for the user
        with ExitStack() as stack:
            if folder is not None:
                stack.enter_context(locked(folder))
                self._open(folder, resume, overwrite)
            self.close = stack.pop_all().close

    def _open(self, folder: Path, resume: bool, overwrite: bool) -> None:
        if (folder / STUDY_FILE).exists():
            if not overwrite:
                raise InputError(
                    f"{folder} holds a study. Choose another --out, or replace its report with --overwrite."
                )
            (folder / STUDY_FILE).unlink()
        job = self.job.options
        found = read_checkpoint(folder / "checkpoint.json") if resume or not overwrite else None
        if found is not None and not found.finished:
            if not resume:
                raise InputError(
                    f"{folder} holds an unfinished run. Continue it with --resume, or start over with --overwrite."
                )
            _check_same_job(found.job, job, folder)
            self.checkpoint = found.model_copy(update={"job": job})
            self.resumed = True
            self._mend_history(folder / "history.jsonl")
        elif any((folder / name).exists() for name in FINISHED_FILES) and not overwrite:
            if not resume:
                refuse_finished_model(folder)
            _check_same_job(found.job if found else load_result(folder).options, job, folder)
            self.checkpoint = found or Checkpoint(job=job, finished=True, sites_told=True)

    def _mend_history(self, path: Path) -> None:
        """Keep the whole lines of the history, and name those that a power cut has torn."""
        checkpoint = self.checkpoint
        whole = {}
        expected = range(1, checkpoint.training.round if checkpoint.training else 0)
        for line in path.read_bytes().splitlines() if path.exists() else ():
            with suppress(ValidationError):
                if (number := _Line.model_validate_json(line).round) in expected:
                    whole[number] = line + b"\n"
        if lost := [number for number in expected if number not in whole]:
            rounds = f"rounds {lost[0]} to {lost[-1]}" if len(lost) > 1 else f"round {lost[0]}"
            self.repairs = [
                f"The history of {rounds} is lost, because {path.name} was damaged. The model is not affected."
            ]
        text = b"".join(whole[number] for number in sorted(whole))
        checkpoint.history_bytes = len(text)
        if path.exists():
            write_atomically(path, text)

    def save(self, at_once: bool = True) -> None:
        if self.folder is not None and (at_once or time.monotonic() > self._next_save):
            started = time.monotonic()
            self._set_old_model_aside(self.folder)
            write_atomically(self.folder / "checkpoint.json", self.checkpoint.model_dump_json().encode())
            now = time.monotonic()
            self._next_save = now + CHECKPOINT_SECONDS * max((now - started) / USUAL_SAVE_SECONDS, 1.0)
            self._wrote = True

    def _set_old_model_aside(self, folder: Path) -> None:
        """Rename the old model under --overwrite, so it is neither lost if this run fails nor taken for its own."""
        if self._wrote or self.checkpoint.finished:
            return
        _remove(folder, OTHER_RESULTS)
        if (folder / "model.json").exists():
            (folder / "model.json").replace(folder / PREVIOUS_MODEL)
            _remove(folder, RESULTS)

    def set_aside(self) -> None:
        """Make way at once, so that an interrupted study does not find an older one's result here."""
        if self.folder is not None:
            self._set_old_model_aside(self.folder)
            (self.folder / "checkpoint.json").unlink(missing_ok=True)

    def discard(self) -> None:
        """Remove the checkpoint of a run that could only fail again, so that the folder is free for a mended job."""
        if self.folder is not None and self._wrote:
            (self.folder / "checkpoint.json").unlink(missing_ok=True)

    def record(self, entry: dict[str, Any]) -> None:
        """Add a line of history. It replaces whatever an interrupted run wrote after its checkpoint."""
        if self.folder is None:
            self._entries.append(entry)
            return
        with (self.folder / "history.jsonl").open("ab") as file:
            if file.tell() > self.checkpoint.history_bytes:
                file.truncate(self.checkpoint.history_bytes)
            file.write(json.dumps(entry, ensure_ascii=False).encode() + b"\n")
            self.checkpoint.history_bytes = file.seek(0, 2)

    def forget_history(self) -> None:
        """For training that starts over."""
        self._entries = []
        self.checkpoint.history_bytes = 0

    def history(self) -> Iterator[dict[str, Any]]:
        return iter(self._entries) if self.folder is None else read_history(self.folder)

    def finish(self, result: Result, files: Callable[[], dict[str, bytes]]) -> None:
        if self.folder is not None:
            self._set_old_model_aside(self.folder)
            for name, data in files().items():
                write_atomically(self.folder / name, data)
            result.save(self.folder / result.file_name)
            (self.folder / PREVIOUS_MODEL).unlink(missing_ok=True)
        self.checkpoint.finished = True
        self.save()


def _remove(folder: Path, patterns: tuple[str, ...]) -> None:
    for path in (path for pattern in patterns for path in folder.glob(pattern) if path.is_file()):
        path.unlink()


def read_history(folder: Path) -> Iterator[dict[str, Any]]:
    if (path := folder / "history.jsonl").exists():
        with path.open(encoding="utf-8") as file:
            yield from map(json.loads, file)


def whole_history(folder: Path) -> list[dict[str, Any]] | None:
    """Return a finished run's history, or None if it is damaged. A model opens without one."""
    try:
        return list(read_history(folder))
    except (OSError, ValueError):
        return None


def differences_between(old: Options, new: Options) -> dict[str, str]:
    """Return how the jobs differ, in words, by option."""
    before = _what_a_resume_must_keep(old)
    return {
        name: f"{flag(name)} was {getattr(old, name)} and is {getattr(new, name)}"
        for name, value in _what_a_resume_must_keep(new).items()
        if value != before[name]
    }


def _check_same_job(old: Options, new: Options, folder: Path) -> None:
    if differences := differences_between(old, new):
        raise InputError(
            f"The job differs from the one in {folder}: {'; '.join(differences.values())}. "
            "Restore it, or choose another --out."
        )


def _what_a_resume_must_keep(options: Options) -> dict[str, Any]:
    """Return the options to compare. `same_rows` writes the formulas in `complete`, so only their meaning counts."""
    needed = [formula_meaning(parse_formula(text, STAND_INS_FOR_A_DOT)) for text in options.complete]
    errors = "classical" if options.errors == "auto" else options.errors  # which errors to give changes no fit
    return dict(options) | {"round_timeout": None, "complete": needed, "errors": errors}
