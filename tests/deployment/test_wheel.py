import os
import subprocess
import sys
import tomllib
import zipfile

import silofit
from support.tables import ROOT


def test_the_demo_runs_from_a_built_wheel_without_the_optional_packages(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT], check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(installed := tmp_path / "installed")
    for absent in ("torch", "sklearn", "pandas"):
        (installed / f"{absent}.py").write_text("raise ImportError")
    script = "import silofit.cli, silofit_server; print(silofit.__file__, silofit_server.__file__); silofit.cli.main()"
    options = {
        "cwd": tmp_path,
        "env": os.environ | {"PYTHONPATH": str(installed)},
        "capture_output": True,
        "text": True,
    }
    shown = subprocess.run([sys.executable, "-c", script, "demo", "--out", "out"], **options)
    assert shown.returncode == 0, shown.stderr
    assert shown.stdout.count(str(installed)) == 2 and silofit.load(tmp_path / "out").metrics.r2 > 0.8
    assert (installed / "silofit" / "flower_app" / "pyproject.toml").exists()


def test_the_small_install_is_all_but_what_a_site_has_no_use_for():
    whole = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    small = (ROOT / "docker" / "site-requirements.txt").read_text().splitlines()[1:]
    assert [each for each in whole if not each.startswith(("matplotlib", "numba", "python-docx", "scipy"))] == small


def test_a_site_serves_a_study_with_the_small_install(processes, files, tmp_path):
    (absent := tmp_path / "absent").mkdir()
    for name in ("scipy", "numba", "matplotlib", "docx", "pandas"):
        (absent / f"{name}.py").write_text("raise ModuleNotFoundError(name=__name__)")
    (study := tmp_path / "study.toml").write_text(
        """
        strategy = "exact"
        [[analysis]]
        name = "table1"
        describe = ["age", "ward"]
        [[analysis]]
        name = "curve"
        formula = "y ~ ns(age, 3) + dose"
        by_site = true
        [[analysis]]
        name = "mixed"
        formula = "I(y > 13) ~ dose + (1 | site)"
        family = "binomial"
        [[analysis]]
        name = "rounds"
        formula = "I(y > 13) ~ dose"
        family = "binomial"
        link = "probit"
        strategy = "fedavg"
        rounds = 3
        """
    )
    small = {"env": os.environ | {"PYTHONPATH": str(absent)}}
    check = processes.start("check", files[0], "--study", study, **small)
    clients = [processes.client(path, "--study", study, "--out", path.stem, **small) for path in files[:2]]
    for process in (check, processes.server("--sites", 2, "--config", study), *clients):
        process.ends_with(0)
    fit = processes.start(
        "fit", *files, "--target", "y", "--strategy", "exact", "--runtime", "inline", "--out", "o", **small
    )
    assert "needs 'scipy'" in fit.ends_with(2)
    assert silofit.load(tmp_path / "site0" / "curve").coefficients == silofit.load(processes.out / "curve").coefficients
