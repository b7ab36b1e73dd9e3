import html
import json
import os
import re
import shutil
import subprocess

import pytest

import silofit

HOSTILE = "<script>alert(1)</script>"


@pytest.fixture
def report(sites, tmp_path):
    renamed = {
        f"<img src=x>{n}": t.rename(columns={"age": HOSTILE}).replace({"west": "$x^$"})
        for n, t in enumerate(sites.values())
    }
    next(iter(renamed.values())).loc[:2, "dose"] = None
    model = silofit.fit(
        renamed, "y", features=[HOSTILE, "dose", "ward"], strategy="fedprox", fraction=0.5, rounds=8, out=tmp_path
    )
    return renamed, model, tmp_path / "report.html"


def test_the_report_has_every_part_and_keeps_names_as_text(report):
    page = report[2].read_text()
    assert re.findall("<h2>(.*?)</h2>", page) == [
        "Loss by round", "Coefficients", "Error by site", "Who took part", "How the sites differ",
        "Residuals", "Rows dropped", "What left each site", "The job",
    ]  # fmt: skip
    assert "<script" not in page and "<img" not in page and "http:" not in page and "https:" not in page
    assert html.escape(HOSTILE) in page and "ward=$x^$" in page and ">missing dose<" in page


def test_the_job_in_the_report_repeats_the_run(report, tmp_path):
    sites, model, path = report
    (tmp_path / "job.toml").write_text(html.unescape(re.search("<pre>(.*)</pre>", path.read_text(), re.DOTALL)[1]))
    assert silofit.fit(sites, config=tmp_path / "job.toml").coefficients == model.coefficients


@pytest.mark.thorough
def test_the_report_opens_in_chromium_with_no_request_and_no_console_message(report, tmp_path):
    if not (browser := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not on PATH")
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += [
        "--disable-component-update",
        "--disable-sync",
        "--host-resolver-rules=MAP * ~NOTFOUND",
        "--enable-logging=stderr",
    ]
    flags += [
        f"--user-data-dir={tmp_path / 'profile'}",
        f"--log-net-log={tmp_path / 'net.json'}",
        *["--no-sandbox"] * (os.geteuid() == 0),
    ]
    shown = subprocess.run(
        [browser, *flags, "--dump-dom", report[2].as_uri()], capture_output=True, text=True, timeout=120
    )
    assert "Loss by round" in shown.stdout and "CONSOLE" not in shown.stderr
    requests = [
        event["params"]
        for event in json.loads((tmp_path / "net.json").read_text())["events"]
        if "initiator" in event.get("params", {})
    ]
    assert [each for each in requests if each["initiator"] in ("null", "file://")] == []
