"""Flower's own SuperLink and SuperNodes on loopback, with TLS and node authentication, driven by `flwr run`."""

import json
import os
import socket
import subprocess
import sys
import sysconfig
import time
from collections.abc import Mapping
from contextlib import ExitStack, closing
from pathlib import Path

from silofit.deploy.authority import SUPERNODE_KEY
from silofit.launch.order import Launch, add_complaints
from silofit.launch.sandbox import HOST, Sandbox
from silofit_client.settings import SiteSettings
from silofit_client.tables.reading import Source
from silofit_common.crypto.kit import CA_FILE, CERT_FILE, KEY_FILE
from silofit_common.errors import InputError, RunError
from silofit_common.results.loading import load_result
from silofit_common.spec.study import UNNAMED, Study
from silofit_server.study.folders import StudyFolder, StudyOutcome

APP_FOLDER = Path(__file__).parent.parent / "flower_app"
START_SECONDS = 180.0


def run_on_superlink(sources: Mapping[str, Source], study: Study, how: Launch) -> StudyOutcome:
    """Run a study of one job."""
    job = study.analyses[UNNAMED]
    if how.code.rule:
        raise InputError("A SuperNode keeps no state for a --local rule. Use the grpc or the inline runtime.")
    with closing(StudyFolder(how.out, study, how.resume, how.overwrite)) as folder:  # the ServerApp opens it again
        if outcome := folder.earlier_outcome(how.progress.say):
            return outcome
    with Sandbox() as box:
        engine = _Engine(box)
        out = (how.out or box.folder / "out").resolve()
        how.progress.say("Starting Flower's SuperLink and SuperNodes. An exchange takes several seconds on them.")
        engine.start([*map(SiteSettings.model_validate, box.prepare(sources, how.site_policy()))])
        job_file = box.write_toml("job.toml", job.options.model_dump(exclude_unset=True, exclude_none=True))
        events = box.folder / "events"
        events.touch()
        config = {"job": job_file, "sites": len(sources), "out": str(out), "wait": START_SECONDS}
        config |= {"resume": how.resume, "overwrite": how.overwrite, "events": str(events)}
        engine.spawn("flwr", "run", str(APP_FOLDER), "--stream", "--run-config", box.write_toml("run.toml", config))
        status, message = engine.follow(events, how)
        if status:
            error = (InputError if status == InputError.status else RunError)(message)
            add_complaints(error, box.complaints())
            raise error
        return StudyOutcome(study, {UNNAMED: load_result(out)})


class _Engine:
    def __init__(self, box: Sandbox) -> None:
        self._box = box
        self._log = box.folder / "flower.log"
        self._running: list[subprocess.Popen[bytes]] = []
        scripts = [sysconfig.get_path("scripts"), str(Path(sys.executable).parent), os.environ.get("PATH", "")]
        self._env = {
            "FLWR_HOME": str(box.folder / "flwr"),
            "PATH": os.pathsep.join(scripts),
            "NO_PROXY": HOST,
            "no_proxy": HOST,
        }

    def spawn(self, *command: str, home: Path | None = None) -> "subprocess.Popen[bytes]":
        with self._log.open("ab") as log:
            env = self._env | ({"FLWR_HOME": str(home)} if home else {})
            self._running.append(self._box.start(command, env, stdin=subprocess.DEVNULL, stdout=log, stderr=log))
        return self._running[-1]

    def start(self, sites: list[SiteSettings]) -> None:
        port, *node_ports = _free_ports(1 + len(sites))
        kit = self._box.folder / "server"
        address = f"{HOST}:{port}"
        tls = (
            "--ssl-ca-certfile",
            str(kit / CA_FILE),
            "--ssl-certfile",
            str(kit / CERT_FILE),
            "--ssl-keyfile",
            str(kit / KEY_FILE),
        )
        self.spawn(
            "flower-superlink",
            "--port",
            str(port),
            *tls,
            "--enable-supernode-auth",
            "--disable-runtime-dependency-installation",
        )
        home = Path(self._env["FLWR_HOME"])
        home.mkdir(exist_ok=True)
        connection = {"default": "silofit", "silofit": {"address": address, "root-certificates": str(kit / CA_FILE)}}
        self._box.write_toml(home / "config.toml", {"superlink": connection})
        self._await_port(port)
        for settings, node_port in zip(sites, node_ports, strict=True):
            key = Path(settings.kit or "") / SUPERNODE_KEY
            if self.spawn("flwr", "supernode", "register", str(key.with_suffix(".pub"))).wait():
                raise self._failure()
            self._running.pop()
            config = self._box.write_toml(key.with_name("node.toml"), settings.node_config())
            trust = "--root-certificates", str(kit / CA_FILE), "--auth-supernode-private-key", str(key)
            node = "--superlink", address, "--port", str(node_port), "--node-config", config
            self.spawn("flower-supernode", *node, *trust, home=key.with_name("flwr"))

    def _await_port(self, port: int) -> None:
        deadline = time.monotonic() + START_SECONDS
        while True:
            with socket.socket() as probe:
                if probe.connect_ex((HOST, port)) == 0:
                    return
            if time.monotonic() > deadline or self._running[0].poll() is not None:
                raise self._failure()
            time.sleep(0.1)

    def follow(self, events: Path, how: Launch) -> tuple[int, str]:
        """Pass the run's messages on, and return its status and its error."""
        try:
            with events.open(encoding="utf-8") as file:
                while True:
                    stopped = any(process.poll() is not None for process in self._running)
                    for kind, *details in map(json.loads, file.readlines()):
                        if kind == "end":
                            return details[0], details[1]
                        getattr(how.progress, kind)(*details)
                    if stopped:
                        raise self._failure()
                    time.sleep(0.2)
        finally:
            how.progress.close()

    def _failure(self) -> RunError:
        tail = self._log.read_text(errors="replace").splitlines()[-12:]
        return RunError("\n  ".join(["A Flower process stopped early. Its log ends:", *tail]))


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(count)]
