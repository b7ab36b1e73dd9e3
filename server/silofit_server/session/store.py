"""The output folder: the checkpoint, the history, the report and the model."""

import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from silofit_common.errors import InputError
from silofit_common.files import refuse_finished_model, write_atomically
from silofit_common.job import Job, flag
from silofit_common.results.model import ModelFile
from silofit_server.session.checkpoint import Checkpoint, read_checkpoint

PREVIOUS_MODEL = "model.previous.json"
# Rounds quicker than this share a checkpoint. A resumed run repeats them and gets the same bits.
CHECKPOINT_SECONDS = 0.1


class Store:
    """With no folder, the history stays in memory and nothing is written."""

    def __init__(self, folder: Path | None, job: Job, resume: bool = False, overwrite: bool = False) -> None:
        self.folder, self.checkpoint, self.resumed = folder, Checkpoint(job=job), False
        self._entries: list[dict[str, Any]] = []
        self._saved_at, self._wrote = 0.0, False
        if folder is not None:
            self._open(folder, resume, overwrite)

    def _open(self, folder: Path, resume: bool, overwrite: bool) -> None:
        if folder.exists() and not folder.is_dir():
            raise InputError(f"--out {folder} is a file, not a folder.")
        found = read_checkpoint(folder / "checkpoint.json") if resume or not overwrite else None
        if found is not None and not found.finished:
            if not resume:
                raise InputError(
                    f"{folder} holds an unfinished run. Continue it with --resume, or start over with --overwrite."
                )
            _check_same_job(found.job, self.checkpoint.job, folder)
            self.checkpoint, self.resumed = found.model_copy(update={"job": self.checkpoint.job}), True
        elif (folder / "model.json").exists() and not overwrite:
            if not resume:
                refuse_finished_model(folder)
            self.checkpoint = found or Checkpoint(job=self.checkpoint.job, finished=True, sites_told=True)
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"Cannot make {folder}: {error.strerror}.") from None

    def save(self, at_once: bool = True) -> None:
        if self.folder is not None and (at_once or time.monotonic() - self._saved_at > CHECKPOINT_SECONDS):
            self._set_old_model_aside(self.folder)
            write_atomically(self.folder / "checkpoint.json", self.checkpoint.model_dump_json().encode())
            self._saved_at, self._wrote = time.monotonic(), True

    def _set_old_model_aside(self, folder: Path) -> None:
        """Under --overwrite, the old model is not lost if this run fails, and is not mistaken for this run's."""
        if not self._wrote and not self.checkpoint.finished and (folder / "model.json").exists():
            (folder / "model.json").replace(folder / PREVIOUS_MODEL)
            (folder / "report.html").unlink(missing_ok=True)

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

    def history(self) -> Iterator[dict[str, Any]]:
        return iter(self._entries) if self.folder is None else read_history(self.folder)

    def finish(self, model: ModelFile, report: Callable[[], str]) -> None:
        if self.folder is not None:
            write_atomically(self.folder / "report.html", report().encode())
            model.save(self.folder / "model.json")
            (self.folder / PREVIOUS_MODEL).unlink(missing_ok=True)
        self.checkpoint.finished = True
        self.save()


def read_history(folder: Path) -> Iterator[dict[str, Any]]:
    if (path := folder / "history.jsonl").exists():
        with path.open(encoding="utf-8") as file:
            yield from map(json.loads, file)


def _check_same_job(old: Job, new: Job, folder: Path) -> None:
    changed = [
        name for name in Job.model_fields if name != "round_timeout" and getattr(old, name) != getattr(new, name)
    ]
    if changed:
        differences = "; ".join(
            f"{flag(name)} was {getattr(old, name)} and is {getattr(new, name)}" for name in changed
        )
        raise InputError(
            f"The job differs from the one in {folder}: {differences}. Restore it, or use --overwrite alone."
        )
