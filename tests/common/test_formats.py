"""What users stored with a released format opens whole. The samples in tests/formats are never edited."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

import silofit
from support import oracles
from support.tables import ROOT, pooled, with_ones

RELEASED = sorted((ROOT / "tests" / "formats").iterdir())


@pytest.mark.parametrize("folder", RELEASED, ids=lambda folder: folder.name)
def test_a_stored_model_opens_whole_and_predicts(folder):
    model, files = silofit.load(folder / "model.json"), sorted(folder.glob("*.csv"))
    stored, loaded = json.loads((folder / "model.json").read_text()), model.model_dump(mode="json", exclude_unset=True)
    assert {name: loaded[name] for name in stored} == stored
    terms, target = pooled({path: pd.read_csv(path) for path in files})
    np.testing.assert_allclose(model.predict(files), with_ones(terms) @ oracles.least_squares(terms, target))


@pytest.mark.parametrize("folder", RELEASED, ids=lambda folder: folder.name)
def test_a_stored_checkpoint_resumes_with_its_job_file_and_policy(folder, tmp_path, capfd):
    shutil.copytree(folder / "unfinished", tmp_path / "out")
    files, options = sorted(folder.glob("*.csv")), {"config": folder / "job.toml", "policy": folder / "policy.toml"}
    resumed = silofit.fit(files, out=tmp_path / "out", resume=True, verbose=True, **options)
    assert "Resuming after round 4" in capfd.readouterr().err
    assert resumed.coefficients == pytest.approx(silofit.fit(files, strategy="exact", **options).coefficients, rel=1e-6)
