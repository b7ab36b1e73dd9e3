"""An analyst's end of a standing server: submitting a study, asking after it, and fetching its results."""

import shutil
import tempfile
import time
import warnings
import zipfile
from collections.abc import Sequence
from io import BytesIO
from pathlib import Path
from typing import Any, Self

import grpc
import tomli_w

from silofit.study_files import keys_of, read_study
from silofit_client.runtime.connection import dial_for, refusal_in
from silofit_client.runtime.diagnosis import Diagnosis
from silofit_common.console import Say, say, stay_quiet
from silofit_common.crypto.kit import Kit, may_dial
from silofit_common.errors import InputError, RunError
from silofit_common.files import read_text, read_toml, write_atomically
from silofit_common.limits import MAX_STUDY_BYTES
from silofit_common.names import listing
from silofit_common.pauses import GrowingPause
from silofit_common.results.loading import finished_results
from silofit_common.wire import desk, transport
from silofit_common.wire.desk import Status, StudyStatus, Submission
from silofit_server.consortium.submissions import parse_submission, study_in

RECEIPT = "submission.json"
POLL_SECONDS = 0.5
CALL_SECONDS = 600.0
LONGEST_PAUSE = 30.0
FIRST_PATIENCE = 30.0  # for a server that is just starting. Once it has the study, there is no limit


class Analyst:
    """It keeps one connection until it is closed. The coordinator may use it too, with the server's kit."""

    def __init__(self, kit: Path | str, server: str | None = None, proxy: str | None = None, tell: Say = say) -> None:
        own = Kit.load(Path(kit), "analyst", "server")
        if not may_dial(own.certificate):
            raise InputError(
                f"The certificate in {kit} can only serve. Renew it with `silofit provision --renew`, or use an "
                "analyst's kit."
            )
        self._dial = dial_for(own.name, own, server, proxy)
        self._channel = self._dial.channel()
        self._tell = tell
        self.doubts: list[str] = []  # whether the finished study that was last sent is up to date

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._channel.close()

    def _call(self, name: str, request: bytes, patience: float = 0.0) -> bytes:
        dial = self._dial
        started = time.monotonic()
        pause = GrowingPause(LONGEST_PAUSE)
        told = ""
        while True:
            call: Any = self._channel.unary_stream(f"/{transport.SERVICE}/{name}")
            try:
                return b"".join(call(request, metadata=dial.metadata(), timeout=CALL_SECONDS))
            except grpc.RpcError as error:
                self._raise_if_refused(error)
                is_full = error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
                finding = (
                    Diagnosis(f"The server cannot do that now. {error.details()}") if is_full else dial.diagnosis()
                )
            if finding.final or time.monotonic() - started >= patience:
                raise RunError(finding.text)
            if told != finding.text:
                self._tell(f"Waiting for the server. {finding.text}")
                told = finding.text
            self._channel.close()  # so that it does not dial by itself during the pause
            time.sleep(pause.begin())
            self._channel = dial.channel()

    def _raise_if_refused(self, error: grpc.RpcError) -> None:
        if error.code() == grpc.StatusCode.INVALID_ARGUMENT:
            raise InputError(error.details() or "") from None
        if error.code() == grpc.StatusCode.UNIMPLEMENTED:
            raise InputError(f"The server at {self._dial.address} takes no studies. It needs --keep-serving.") from None
        if error.code() == grpc.StatusCode.UNKNOWN:
            raise RunError(f"The server met an error of its own: {error.details()}") from None
        if refusal := refusal_in(self._dial, error):
            raise RunError(refusal) from None

    def status(self) -> Status:
        return Status.model_validate_json(self._call(desk.STATUS, b""))

    def withdraw(self, study: str) -> None:
        self._call(desk.WITHDRAW, study.encode())

    def send(self, path: Path, sites: Sequence[str] = (), patience: float = 0.0, again: bool = False) -> StudyStatus:
        """Send the study, after checking it as the server will."""
        if path.is_file() and path.stat().st_size > MAX_STUDY_BYTES:
            raise InputError(f"A study file may have {MAX_STUDY_BYTES >> 10} KiB, and {path} has more.")
        models = {name: text.decode() for name, text in read_study(path).models.items()}
        keys = keys_of(path)  # the server opens no file, so a standard population is written into the text
        text = read_text(path) if keys == read_toml(path) else tomli_w.dumps(keys)
        data = Submission.model_construct(study=text, models=models, sites=tuple(sites)).model_dump_json()
        study_in(parse_submission(data.encode()), self._dial.name)
        status = Status.model_validate_json(
            self._call(desk.SUBMIT_AGAIN if again else desk.SUBMIT, data.encode(), patience)
        )
        [study] = status.studies
        self._tell(f"Study {study.id} is version {study.version} of '{study.title}', for {listing(study.sites, 50)}.")
        if not sites and (newer := [each.name for each in status.sites if each.name not in study.sites]):
            self._tell(f"It was submitted before {listing(newer)} joined. For a new roster, give --site for each site.")
        for warning in status.warnings:
            self._tell(warning)
        if study.state == "finished":
            self.doubts = [each for each in status.warnings if "--again" in each]
        return study

    def wait_for(self, study: StudyStatus) -> StudyStatus:
        told = ""
        while not study.has_ended:
            time.sleep(POLL_SECONDS)
            [study] = Status.model_validate_json(self._call(desk.STATUS, study.id.encode(), float("inf"))).studies
            if not study.has_ended and told != (news := f"It is {state_in_words(study).rstrip('.')}."):
                self._tell(told := news)
        return study

    def fetch(self, study: StudyStatus, out: Path) -> None:
        """Fetch the study's results. Another study's in that folder are moved beside it."""
        data = self._call(desk.FETCH, study.id.encode(), float("inf"))
        out = out.resolve()
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=out.parent, prefix=f".{out.name}") as draft:
            zipfile.ZipFile(BytesIO(data)).extractall(fetched := Path(draft) / "results")
            write_atomically(fetched / RECEIPT, study.model_dump_json(indent=1).encode())
            earlier = receipt_in(out)
            if earlier and earlier.id != study.id:
                kept = out.with_name(f"{out.name}-{earlier.id}")
                shutil.copytree(out, kept, dirs_exist_ok=True)
                self._tell(f"The results of version {earlier.version} of '{earlier.title}' are now in {kept}.")
                out.rename(Path(draft) / "earlier")
            write_atomically(out / RECEIPT, (fetched / RECEIPT).read_bytes())
            shutil.copytree(fetched, out, dirs_exist_ok=True)

    def submit(self, path: Path, out: Path | None, sites: Sequence[str] = (), again: bool = False) -> StudyStatus:
        """Wait for its end, and fetch whatever results it has."""
        if out:
            receipt_in(out)
        study = self.wait_for(self.send(path, sites, FIRST_PATIENCE, again))
        if study.has_results and out:
            self.fetch(study, out)
        return study


def receipt_in(folder: Path) -> StudyStatus | None:
    """Return the status of the study whose results were fetched there. A folder with anything else is refused."""
    if (folder / RECEIPT).exists():
        try:
            return StudyStatus.model_validate_json(read_text(folder / RECEIPT))
        except ValueError:
            raise InputError(f"{folder / RECEIPT} is damaged. Choose another --out.") from None
    if folder.exists() and (not folder.is_dir() or any(folder.glob("[!.]*"))):
        raise InputError(f"{folder} holds other files. Choose another --out.")
    return None


def state_in_words(study: StudyStatus) -> str:
    if study.state == "waiting" and study.reasons:
        awaited = "; ".join(f"{site} ({reason})" for site, reason in study.reasons.items())
        return f"waiting for {awaited}. {study.message}" if study.message else f"waiting for {awaited}"
    return f"{study.state}. {study.message}" if study.message else study.state


def error_of(study: StudyStatus) -> InputError | None:
    if study.state == "finished":
        return None
    return InputError(
        f"Study {study.id} {'failed' if study.state == 'failed' else f'was {study.state}'}. {study.message}"
    )


def submit(
    study: Path | str,
    kit: Path | str,
    *,
    out: Path | str | None = None,
    sites: Sequence[str] = (),
    wait: bool = True,
    again: bool = False,
    server: str | None = None,
    proxy: str | None = None,
    verbose: bool = False,
) -> Any:
    """Send a study file to the consortium's server, and return its results as `run_study` does, or a job's as `fit`.

    With `wait=False` it returns at once, with the study's entry of `status`.
    """
    from silofit.api import as_users_meet

    with (
        Analyst(kit, server, proxy, say if verbose else stay_quiet) as analyst,
        tempfile.TemporaryDirectory() as scratch,
    ):
        if not wait:
            return analyst.send(Path(study), sites, again=again).model_dump()
        folder = Path(out or Path(scratch) / "results")
        ended = analyst.submit(Path(study), folder, sites, again)
        for doubt in analyst.doubts:
            warnings.warn(doubt, stacklevel=2)
        error = error_of(ended)
        if error and not ended.has_results:
            raise error
        if error:
            warnings.warn(str(error), stacklevel=2)
        names = read_study(Path(study)).analyses
        results = {name: as_users_meet(each) for name, each in finished_results(folder, names).items()}
    return results.get("") if list(names) == [""] else {name: results.get(name, error) for name in names}


def status(kit: Path | str, *, server: str | None = None, proxy: str | None = None) -> dict[str, Any]:
    """Return who is connected, and each study's state, as `silofit status --json` gives them."""
    with Analyst(kit, server, proxy) as analyst:
        return analyst.status().model_dump()
