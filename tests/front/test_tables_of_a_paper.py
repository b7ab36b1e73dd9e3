"""Labels inside terms, curves by their tests, the univariable column, and the figures in the Word file."""

import docx
import pytest

import silofit
from silofit_server.report.model_tables import model_table
from silofit_server.report.paper import label_of
from support.followed import treated_by_choice

STUDY = """
labels = { age = "Age, years", bmi = "Body mass", arm = "Arm", log = "No column" }

[[analysis]]
name = "adjusted"
formula = 'relapsed ~ ns(age, df = 3) + log(bmi) + arm + I(age > 60 & arm == "bmi" | bmi > 27)'
family = "binomial"
univariable = true
"""


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("paper")
    (folder / "study.toml").write_text(STUDY)
    [model] = silofit.run_study(
        treated_by_choice(), folder / "study.toml", site_column="site", out=folder / "out"
    ).values()
    return model.file, folder / "out"


def test_a_label_reaches_a_column_inside_a_term_and_leaves_functions_and_texts_alone(written):
    model, _ = written
    assert label_of(model, "log(bmi)") == "log(Body mass)"
    assert label_of(model, 'I(age > 60 & arm == "bmi")') == 'Age (years) > 60 & Arm == "bmi"'


def test_a_spline_has_its_tests_in_the_table_and_no_coefficient(written):
    model, _ = written
    lines = {line[0]: line for line in model_table("", model).lines}
    assert "see the figure" in lines["Age, years (curve)"]
    assert lines["  non-linearity"][-1] == f"{model.non_linearity['age'].p:.3f}"
    assert not any("ns(" in label for label in lines)


def test_the_univariable_column_is_the_fit_of_that_term_alone(written):
    model, out = written
    alone = silofit.fit(treated_by_choice(), site_column="site", formula="relapsed ~ log(bmi)", family="binomial")
    assert model.univariable.estimates["log(bmi)"][0] == pytest.approx(alone.coefficients["log(bmi)"])
    assert "Odds ratio (95% CI), univariable" in model_table("", model).headings
    assert (out / "adjusted" / "univariable.csv").read_text().startswith("term,estimate,std.error")


def test_the_word_file_has_every_figure_with_a_caption(written):
    _, out = written
    document = docx.Document(out / "tables.docx")
    captions = [each.text for each in document.paragraphs if each.text.startswith("Figure")]
    figures = {path.name for path in out.rglob("*.svg")}
    assert len(document.inline_shapes) == len(captions) == len(figures) > 1
    assert captions[0].startswith("Figure 1. relapsed by Age, years")
