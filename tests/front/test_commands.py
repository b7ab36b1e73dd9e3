import csv
import io
import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import silofit
from support import oracles
from support.processes import free_address
from support.tables import ROOT, pooled, real_set, write_sites

INLINE = ("--target", "y", "--runtime", "inline")


@pytest.fixture
def model(files, tmp_path):
    silofit.fit(files, "y", strategy="exact", out=tmp_path / "model")
    return tmp_path / "model" / "model.json"


def test_an_option_that_does_not_apply_is_named(cli, files, model, tmp_path):
    assert "--site has no effect" in cli("predict", model, files[0], "--site", "site0")[2]
    job = *files, *INLINE, "--strategy", "exact"
    assert "--reference has no effect on 'y'" in cli("fit", *job, "--reference", "y=1", "--out", tmp_path / "a")[2]
    (study := tmp_path / "s.toml").write_text('analysis = [{name = "all"}, {name = "old", where = "age > 50"}]')
    said = cli("fit", *job, "--config", study, "--where", "dose > 0", "--out", tmp_path / "b")[2]
    assert "--where is only a default for a study, so it does not apply to old." in said


def test_fit_writes_its_files_prints_the_table_and_keeps_a_finished_model(cli, files, tmp_path):
    command = "fit", *files, *INLINE, "--rounds", 3, "--out", tmp_path / "out"
    status, out, err = cli(*command)
    saved = (tmp_path / "out" / "model.json").read_text()
    assert status == 0 and "round 3/3" in err and "Secure aggregation is off" in err
    assert f"{json.loads(saved)['coefficients']['ward=west']:.6g}" in out and "--strategy exact" in out
    assert {path.name for path in (tmp_path / "out").iterdir()} == {
        "coefficients.csv",
        "flow.csv",
        "flow.svg",
        "silofit.R",
        "model.json",
        "history.jsonl",
        "report.html",
        "checkpoint.json",
    }
    assert cli(*command, "--seed", 1)[0] == 2 and cli(*command, "--resume")[0] == 0
    assert (tmp_path / "out" / "model.json").read_text() == saved
    assert cli(*command, "--seed", 1, "--overwrite")[0] == 0
    assert (tmp_path / "out" / "model.json").read_text() != saved


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere.csv"], "There is no file nowhere.csv."),
        (["--features", "aeg"], "No site has a column 'aeg'. Did you mean 'age'?"),
        (["--where", "ward == east"], 'If it is a value, put it in quotes: "east".'),
        (["--where", 'ward == "eest"'], 'Check the filter: no row has ward == "eest".'),
        (["--where", "ward == 1"], 'no row has ward == "1".'),
        (["--target", "doze"], "no column 'doze'. Did you mean 'dose'?"),
        (["--target", "ward"], "The target 'ward' holds text"),
        (["--fraction", "2"], "--fraction cannot be '2'"),
        (["--reference", "ward=south"], "no level 'south'. Its levels are east, north, west."),
        (["--min-sites", "9"], "a round picks only 4"),
        (["--config", "nowhere.toml"], "Cannot read nowhere.toml"),
        (["--nonsense"], "No such option"),
    ],
)
def test_bad_input_gets_one_message_and_status_two(cli, files, tmp_path, arguments, message):
    status, out, err = cli("fit", *files, *INLINE, "--out", tmp_path / "out", *arguments)
    assert (status, out, err.count("error:")) == (2, "", 1)
    assert message in err


def test_predict_gives_one_row_for_each_input_row(cli, model, files, sites, tmp_path):
    new = tmp_path / "new.csv"
    new.write_text("Ref;WARD;dose;age\n007;West;1,5;40\n12E3;south;2;50\n009;east;;60\n")
    status, out, err = cli("predict", model, new, files[0], "--interval")
    table, (terms, target) = pd.read_csv(io.StringIO(out), dtype={"Ref": str}), pooled(sites)
    oracle = oracles.least_squares(terms, target)
    assert status == 0 and table.Ref[:3].tolist() == ["007", "12E3", "009"]
    np.testing.assert_allclose(
        table.prediction, [oracle @ [1, 40, 1.5, 0, 1], np.nan, np.nan, *(oracle[0] + terms[:120] @ oracle[1:])]
    )
    assert (table.lower < table.prediction).sum() == 121
    assert err.count("'south'") == 1 and "missing value in dose" in err


def test_predict_names_a_missing_column_and_never_replaces_its_input(cli, model, files, tmp_path):
    (tmp_path / "new.csv").write_text("ages,dose,ward\n1,2,east\n")
    assert "no column 'age'. Did you mean 'ages'?" in cli("predict", model, tmp_path / "new.csv")[2]
    assert cli("predict", model, files[0], "--out", files[0])[0] == 2
    assert "not a silofit model" in cli("predict", files[0], files[0])[2]


def test_check_shows_how_a_file_is_read_and_what_would_leave(cli, sites, tmp_path):
    table = sites["site0"].assign(unit=3, lab=[1.5] + [None] * 119)
    table.loc[0, "ward"] = "attic"
    [path] = write_sites(tmp_path, {"a": table})
    status, out, _ = cli("check", path)
    lines = {line.split()[0]: line for line in out.splitlines() if line}
    assert (
        status == 0
        and "constant here" in lines["unit"]
        and "mostly missing" in lines["lab"]
        and "min_level_rows" in lines["ward"]
    )
    status, out, _ = cli("check", path, "--target", "y", "--features", "age,dose", "--strategy", "exact")
    assert status == 0 and "use 120 rows" in out and "Gram matrix" in out
    status, _, err = cli("check", path, "--target", "y", "--features", "age,ward", "--sites", 1)
    assert status == 2 and "min_level_rows" in err and "attic" in err


def test_hostile_names_stay_text_in_the_terminal_and_in_csv_files(cli, sites, tmp_path):
    names = {"age": "=1+1", "dose": "[bold]\x1b[2J$x^$"}
    hostile = {
        site: t.rename(columns=names).replace({"west": "@SUM(A1)"})
        for site, t in zip(("=cmd", "$x^$", "<script>", "_b"), sites.values(), strict=True)
    }
    files = write_sites(tmp_path / "data", hostile)
    status, out, err = cli("fit", *files, *INLINE, "--rounds", 1, "--out", tmp_path / "out")
    assert status == 0 and "[bold]?[2J$x^$" in out and "\x1b" not in out + err
    assert cli("predict", tmp_path / "out", files[0], "--out", tmp_path / "p.csv")[0] == 0
    assert cli("compare", *files, "--target", "y", "--rounds", 2, "--seeds", 1, "--out", tmp_path / "c")[0] == 0
    assert cli("partition", files[0], "--target", "y", "--sites", 2, "--out", tmp_path / "s")[0] == 0
    for path in (tmp_path / "p.csv", tmp_path / "c" / "results.csv", tmp_path / "s" / "site-1.csv"):
        cells = [cell for row in csv.reader(path.open()) for cell in row]
        assert not [cell for cell in cells if cell.startswith(("=", "@"))] and [
            cell for cell in cells if cell.startswith("'=")
        ]
    assert "@SUM(A1)" in silofit.fit(sorted((tmp_path / "s").iterdir()), "y", rounds=1).levels["ward"]


@pytest.mark.thorough
def test_the_demo_prints_each_fit_beside_the_pooled_one(cli, tmp_path):
    status, out, err = cli("demo", "--out", tmp_path)
    assert err.count("Site 'Torgersen' drops") == 1
    terms, target = real_set("penguins").pooled()
    row = next(line for line in out.splitlines() if line.startswith("sex=male")).split()
    assert status == 0 and out.count("Torgersen") == 1 and "Gorman" in out and len(row) == 9
    assert row[4] == row[5] == f"{oracles.least_squares(terms, target)[-1]:.5g}"
    fedavg, fedprox, auto, exact = map(float, out.partition("RMSE on all birds")[2].split()[:4])
    assert fedavg > 1.05 * fedprox > 1.05 * auto and auto == pytest.approx(exact, rel=1e-3)
    assert silofit.load(tmp_path).secure


@pytest.mark.parametrize("mode", ["vertical", "transfer"])
@pytest.mark.thorough
def test_the_other_demos_leave_a_model_and_a_report(cli, tmp_path, mode):
    assert cli("demo", "--mode", mode, "--out", tmp_path)[0] == 0
    assert silofit.load(tmp_path).mode == mode and "shared rows" in (tmp_path / "report.html").read_text()


def imported_by(code):
    script = f"import sys\n{code}\nprint(*sys.modules, file=sys.stderr)"
    return set(
        subprocess.run(
            [sys.executable, "-c", script], capture_output=True, text=True, check=True, cwd=ROOT
        ).stderr.split()
    )


@pytest.mark.thorough
def test_help_imports_no_flower_and_the_maths_no_network():
    assert not {"flwr", "grpc", "numpy"} & imported_by(
        "from silofit.cli import status_of; status_of(['fit', '--help'])"
    )
    assert not {"flwr", "grpc"} & imported_by(
        "import silofit_common.likelihoods.residuals, silofit_server.solvers.bfgs, "
        "silofit_client.training.numpy_backend"
    )


@pytest.mark.thorough
def test_the_server_of_a_local_run_imports_no_table_reader(files, tmp_path):
    command = ["fit", *map(str, files), "--target", "y", "--strategy", "exact", "--out", str(tmp_path / "out")]
    found = imported_by(
        f"from silofit.cli import begin_command, status_of; begin_command()\nassert status_of({command}) == 0"
    )
    assert "silofit_server.study.folders" in found
    assert not {"pyarrow", "pandas", "httpx._client", "numpy.f2py.rules"} & found


@pytest.mark.thorough
@pytest.mark.parametrize(
    "use",
    [
        "import httpx; assert httpx.URL('http://a/b').path == '/b'",
        "from typer.main import get_command; from typer import Typer",
        "import numpy; numpy.testing.assert_allclose(1, 1)",
    ],
)
def test_a_users_own_code_can_still_use_a_module_that_a_run_skips(use):
    skipping = "from silofit.launch import process; process.begin_command(); process.skip_unused_imports()"
    assert {"httpx._client", "typer.main", "numpy.testing._private"} & imported_by(f"{skipping}; import flwr; {use}")


@pytest.mark.thorough
def test_a_site_imports_no_plotting_or_server_code(files):
    command = ["client", str(files[0]), "--server", free_address(), "--insecure", "--wait", "0.1"]
    found = imported_by(f"from silofit.cli import status_of; status_of({command})")
    assert "silofit_client.app" in found and not {"matplotlib", "jinja2", "torch", "numba", "silofit_server"} & found
