"""The docs' commands, code and links work."""

import os
import re
import runpy
import shutil
import subprocess
import sysconfig

import numpy as np
import pandas as pd
import pytest

import silofit
from silofit.demo import write_islands
from silofit_client.gate.policy import Policy
from silofit_common.results.loading import MODEL_KINDS
from silofit_common.spec.combinations import CLASHES
from silofit_common.spec.job import make_job
from silofit_common.spec.options import WRITTEN, flag
from support.processes import free_address
from support.tables import ROOT

DOCS = ROOT / "docs"


def blocks(page, language):
    return "".join(re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL))


def run_page(page, folder):
    run_script(blocks(page, "sh").replace("127.0.0.1:7443", free_address()), folder)


def run_script(script, folder):
    environment = os.environ | {"PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]}
    subprocess.run(["bash", "-ec", script], cwd=folder, env=environment, check=True, timeout=300)


@pytest.mark.thorough
def test_the_tutorial_runs(tmp_path):
    run_page("tutorial.md", tmp_path)
    assert silofit.load(tmp_path / "logistic").glm.auc > 0.6
    exact, federated, copy = (silofit.load(tmp_path / each).coefficients for each in ("exact", "federated", "site-2"))
    assert federated == copy == pytest.approx(exact, rel=1e-3)


@pytest.mark.thorough
def test_the_study_page_runs(tmp_path):
    run_page("study.md", tmp_path)
    assert (
        silofit.load(tmp_path / "results" / "mixed").random_effects and (tmp_path / "results" / "tables.docx").exists()
    )


@pytest.mark.thorough
def test_the_researchers_page_runs(tmp_path):
    run_page("comparing.md", tmp_path)
    assert (tmp_path / "comparison" / "coefficients.png").exists()
    assert (
        silofit.load(tmp_path / "fedprox").optimum_distance < 0.02 and silofit.load(tmp_path / "annealed").rounds == 100
    )


@pytest.mark.thorough
def test_the_survival_page_runs(tmp_path):
    run_page("survival.md", tmp_path)
    assert silofit.load(tmp_path / "results" / "adjusted").coefficients["arm=new"] == pytest.approx(
        np.log(0.6), abs=0.25
    )
    assert pd.read_csv(tmp_path / "one-year.csv").prediction.between(0.3, 0.95).all()
    assert "Number at risk" in (tmp_path / "results" / "report.html").read_text()


@pytest.mark.thorough
def test_the_paper_page_runs_and_shows_what_it_prints(tmp_path):
    run_page("paper.md", tmp_path)
    summary = "".join(silofit.load(tmp_path / "results" / name).summary() for name in ("adjusted", "weighted"))
    shown = [line for line in blocks("paper.md", "text").splitlines() if "run_silofit" not in line]
    assert [line for line in shown if line not in summary] == []
    if shutil.which("Rscript"):
        subprocess.run(["Rscript", "-"], input=blocks("paper.md", "r"), text=True, cwd=tmp_path, check=True)


@pytest.mark.thorough
def test_the_readmes_server_and_three_clients_run(tmp_path):
    write_islands(tmp_path / "out" / "demo" / "sites")
    [script] = re.findall(r"```sh\n(printf .*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    run_script(script.replace("127.0.0.1:7443", free_address()), tmp_path)
    assert silofit.load(tmp_path / "out" / "server").optimum_distance < 0.02


def test_the_readmes_study_runs(tmp_path, cli):
    (tmp_path / "study.toml").write_text(blocks("../README.md", "toml"))
    random = np.random.default_rng(0)
    for name, risk in (("north", -1), ("south", 0), ("west", 1)):
        rows = pd.DataFrame({"age": random.uniform(10, 90, 400), "sex": random.choice(["f", "m"], 400)})
        rows["died"] = 1 * (risk + (rows.age - 50) / 30 > random.logistic(size=400))
        rows.to_csv(tmp_path / f"{name}.csv", index=False)
    options = "--config", tmp_path / "study.toml", "--out", tmp_path / "results", "--runtime", "inline"
    assert cli("fit", *tmp_path.glob("*.csv"), *options)[0] == 0
    assert not silofit.load(tmp_path / "results" / "adjusted").random_effects.singular
    assert (tmp_path / "results" / "tables.docx").exists()


def test_the_python_page_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(blocks("python.md", "python"), names)
    assert names["scores"].detach().numpy()[:, 0] == pytest.approx(names["predictions"])


def test_the_help_explains_every_option(cli):
    shown = "".join(cli("fit", "--help")[1].split())
    assert [name for name in WRITTEN if flag(name) not in shown] == []
    assert [name for name, field in WRITTEN.items() if "".join(field.description.split()) not in shown] == []


def test_the_options_pages_command_prints_every_refused_combination(capsys):
    [module] = re.findall(r"python -m (\S+)", blocks("options.md", "sh"))
    runpy.run_module(module, run_name="__main__")
    shown = re.sub(r"[`\\]", "", capsys.readouterr().out)
    assert [clash.reason for clash in CLASHES if clash.reason not in shown] == []


def test_the_reference_pages_cover_every_rule_and_key(tmp_path):
    (tmp_path / "job.toml").write_text(blocks("options.md", "toml"))
    assert make_job(tmp_path / "job.toml").options.na == ("chol=0",)
    for page, fields in (
        ("policy.md", Policy.model_fields),
        ("files.md", {name for kind in MODEL_KINDS.values() for name in kind.model_fields}),
    ):
        assert [name for name in fields if f"`{name}`" not in (DOCS / page).read_text()] == []


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(DOCS.glob("*.md"))], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
