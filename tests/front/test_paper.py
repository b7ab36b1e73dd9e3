"""Tables that a co-author can trust: who is in them, under which method, and in a form that Word and LaTeX take."""

import re
import shutil
import subprocess
from dataclasses import replace
from xml.etree import ElementTree

import docx
import numpy as np
import pytest

import silofit
from silofit.study_files import read_study
from silofit_common.results.estimates import Coefficient
from silofit_common.text_table import TextTable
from silofit_server.report.documents import latex, word
from silofit_server.report.model_tables import model_table, models_table
from silofit_server.report.paper import Exhibit, with_interval
from silofit_server.report.svg import log_marks
from support.audits import audit_entries
from support.followed import fit_guarded, guarded, run_guarded, treated_by_choice
from support.tables import write_sites

STUDY = """
title = "Relapse"
[labels]
arm = "Treatment"
relapsed = "relapse"
[[analysis]]
name = "table1"
describe = ["age"]
by = "site"
[[analysis]]
name = "adjusted"
formula = "relapsed ~ arm + stage + age"
family = "binomial"
by_site = true
exposure = "arm"
subgroups = ["sex"]
[[analysis]]
name = "check"
validate = "adjusted"
"""


def study_in(folder, text=STUDY):
    (folder / "study.toml").write_text(text)
    return read_study(folder / "study.toml")


def test_every_table_names_its_sites_and_the_one_that_refused_and_the_methods_are_true(tmp_path):
    wiring = guarded(treated_by_choice())
    wiring.gates["d"] = replace(
        wiring.gates["d"], policy=wiring.gates["d"].policy.model_copy(update={"min_rows": 1000})
    )
    results = run_guarded(wiring, study_in(tmp_path, "skip_refusing_sites = true" + STUDY), tmp_path / "out")
    document = docx.Document(tmp_path / "out" / "tables.docx")
    texts = [each.text for each in document.paragraphs]
    who = (
        f"N = {results['adjusted'].rows}, from 3 sites: a, b and c. Not included: d, because the site's policy refused"
    )
    assert sum(who in each for each in texts) == len(document.tables) == 5
    assert "The policy at d refused" in texts[1] and re.search("their own .*descriptive tables.*coefficients", texts[1])
    page = (tmp_path / "out" / "report.html").read_text()
    assert page.index("Table 1.") < page.index("Methods") and page.count("The run goes on without d") == 1
    for figure in (tmp_path / "out").rglob("*.svg"):
        assert ElementTree.parse(figure).getroot().tag.endswith("svg")
    flow = (tmp_path / "out" / "flow.svg").read_text()
    assert "Not included: d" in flow and f"a ({results['adjusted'].sites['a'].rows}), b (" in flow


def test_a_models_table_has_labels_reference_rows_counts_and_each_estimate_under_its_method():
    rows = treated_by_choice()
    model = fit_guarded(rows, "relapsed ~ arm + stage", family="binomial", by_site=True)
    model.labels = {"ARM": "Treatment"}
    table = model_table("", model)
    assert table.headings[1:6] == [
        "N",
        "Events",
        "Odds ratio (95% CI), pooled rows",
        "p",
        "Meta-analysis of the sites' own fits",
    ]
    heading, control, new, stage, *_ = table.lines
    counts = rows.groupby("arm").relapsed.agg(["size", "sum"]).astype(str)
    assert heading[0] == "Treatment" and control[:4] == ["  control", *counts.loc["control"], "reference"]
    assert new[3].startswith(f"{np.exp(model.coefficients['arm=new']):.2f} (") and stage[4] == "<0.001"
    assert new[5].startswith(f"{np.exp(model.heterogeneity['arm=new'].estimate):.2f} (")


@pytest.mark.parametrize(
    ("figures", "is_ratio", "text"),
    [
        ((1.0004, 1.0001, 1.0007), True, "1.00040 (1.00010 to 1.00070)"),
        ((2.9, 1.2, 14.0), True, "2.90 (1.20 to 14.00)"),
        ((1234.5678, 1000.12, 1469.01), False, "1,235 (1,000 to 1,469)"),
        ((1.0, None, None), True, "1.00"),
        ((2.9, None, None), False, "2.90"),
    ],
)
def test_digits_follow_the_interval(figures, is_ratio, text):
    assert with_interval(Coefficient("", figures[0], low=figures[1], high=figures[2]), is_ratio) == text


def test_a_table_promises_only_what_its_model_has():
    rows = treated_by_choice().assign(months=lambda each: 12 * each.age)
    by_rounds = silofit.fit(rows, formula="cost ~ age", strategy="fedavg", rounds=2, site_column="site").file
    assert "95%" not in str(model_table("", by_rounds)) + str(models_table("", {"a": by_rounds}))
    risks = silofit.fit(rows, formula="relapsed ~ age + months", family="poisson", site_column="site")
    table = model_table("", risks.file)
    assert table.headings[1].startswith("Risk ratio") and table.lines[-1][:2] == ["months", "not estimable"]
    assert "not estimable" in risks.summary()


def test_an_imputation_says_that_a_whole_site_lacks_a_column_and_a_unit_does_not_break_a_list(tmp_path):
    rows = treated_by_choice().assign(bmi=lambda each: each.bmi.where(each.site != "b"))
    text = '[labels]\nage = "Age, years"\n[[analysis]]\nname = "m"\nformula = "cost ~ age + bmi"\nmissing = "impute"\n'
    study_in(tmp_path, "imputations = 2\n" + text)
    model = silofit.run_study(rows, tmp_path / "study.toml", site_column="site", out=tmp_path / "out")["m"]
    page = (tmp_path / "out" / "report.html").read_text()
    assert any("no row at 'b' has bmi" in note for note in model.notes)
    assert "No row at b had bmi" in page and "on Age (years) and bmi" in page


def test_the_methods_name_a_recoded_column_as_the_study_spells_it(tmp_path):
    rows = treated_by_choice().rename(columns={"stage": "Stage", "bmi": "BMI"})
    first, second = sorted(rows.Stage.unique())[:2]
    cleaning = f'recode = "Stage:{first}={second}"\nna = "BMI=26"\n'
    study_in(tmp_path, cleaning + '[[analysis]]\nname = "m"\nformula = "cost ~ Stage + BMI"\n')
    silofit.run_study(rows, tmp_path / "study.toml", site_column="site", runtime="inline", out=tmp_path / "out")
    page = (tmp_path / "out" / "report.html").read_text()
    assert f"In Stage, we recoded {first} as {second}." in page
    assert "In BMI, 26 counted as missing." in page


def test_a_log_axis_has_round_ticks():
    assert list(log_marks(-0.1, 2.4).values()) == ["1", "2", "5", "10"]
    assert list(log_marks(-0.11, 0.11).values()) == ["0.9", "0.95", "1", "1.05", "1.1"]


AWKWARD = [
    TextTable(["", "Größe « Łódź »"], [["возраст 年齢 😀", "χ² ≈ 1 µg"]] * 150, "ε ≥ α, δ", "τ × β₁"),
    TextTable(["", *(f"site {each}" for each in range(66))], [["age", *["54.0 [46.7, 60.0]"] * 66]], "Wide"),
]


def test_a_wide_table_fits_word(tmp_path):
    (tmp_path / "t.docx").write_bytes(word("", [], [*map(Exhibit, AWKWARD)]))
    _, *parts = docx.Document(tmp_path / "t.docx").tables
    assert max(len(each.columns) for each in parts) < 12 and sum(len(each.columns) - 1 for each in parts) == 66


@pytest.mark.thorough
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_any_text_compiles_and_long_and_wide_tables_fit_the_page(tmp_path):
    (tmp_path / "tables.tex").write_bytes(latex(AWKWARD * 3))
    page = r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{tables}\end{document}"
    done = subprocess.run(["pdflatex", "-halt-on-error", page], cwd=tmp_path, capture_output=True, check=False)
    assert done.returncode == 0 and not re.search(rb"Overfull|too large", done.stdout), done.stdout[-2000:]


def test_separate_clients_approve_and_run_a_paper_with_weights_and_validation(processes, cli, tmp_path):
    weighted = (
        '[[analysis]]\nname = "treatment"\nformula = "arm ~ age + stage"\nfamily = "binomial"\n'
        '[[analysis]]\nname = "cox"\nformula = "Surv(time, died) ~ arm"\npropensity = "treatment"\n'
        '[[analysis]]\nname = "curves"\ncurves = "Surv(time, died) ~ arm"\npropensity = "treatment"\n'
    )
    study_in(tmp_path, STUDY + weighted)
    sites = {name: rows.drop(columns="site") for name, rows in treated_by_choice().groupby("site")}
    files, kits, study = write_sites(tmp_path / "data", sites), processes.provision(sites), tmp_path / "study.toml"
    checked = processes.start("check", files[0], "--config", study, "--kit", kits / "sites" / "a")
    server = processes.server("--sites", 4, "--config", study, kits=kits)
    for process in (*[processes.client(path, "--study", study, kits=kits) for path in files], server, checked):
        process.ends_with(0)
    assert "Balance under the propensity weights" in server.said and "pooled ranks" in checked.said
    assert "Levels of sex: f, m." in checked.said  # only the subgroups use it
    audit = audit_entries(cli("audit", "--kit", kits / "sites" / "a")[1])
    assert sorted(line.split(" | ")[1] for line in audit) == [
        "adjusted: relapsed ~ arm + stage + age",
        "check: relapsed ~ arm + stage + age",
        "cox: Surv(time, died) ~ arm + strata(site)",
        "curves: Surv(time, died) ~ arm",
        "table1: age",
        "treatment: arm ~ age + stage",
    ]
    alone = silofit.run_study(files, study)
    assert silofit.load(processes.out / "cox").coefficients == pytest.approx(alone["cox"].coefficients)
    assert silofit.load(processes.out / "adjusted").effects.means == pytest.approx(alone["adjusted"].effects.means)
