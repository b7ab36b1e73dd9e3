import pytest

from silofit_common.errors import InputError
from silofit_common.spec.job import make_job


@pytest.mark.parametrize(("fraction", "sites", "picked"), [(0.29, 100, 29), (0.5, 5, 2), (0.01, 4, 1), (1, 7, 7)])
def test_a_round_picks_the_floor_of_the_fraction_and_at_least_one(fraction, sites, picked):
    assert make_job(target="y", fraction=fraction).analysis.picked(sites) == picked


def test_options_win_over_the_job_file(tmp_path):
    path = tmp_path / "job.toml"
    path.write_text('\ufefftarget = "y"\nlocal-epochs = 2\nrounds = 7\nfeatures = ["a", "b"]\n[na]\nchol = [0, -9]\n')
    job = make_job(path, rounds="9").options
    assert (job.rounds, job.local_epochs, job.features, job.na) == (9, 2, ("a", "b"), ("chol=0", "chol=-9"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fraction": 1.5}, "--fraction cannot be 1.5"),
        ({"lr": "fast"}, "--lr cannot be 'fast'.*number.*auto"),
        ({"l2": "nan"}, "--l2"),
        ({"loss": "hubr"}, "'mse', 'huber', 'mae' or 'quantile'"),
        ({"round": 3}, "Did you mean 'rounds'"),
        ({"na": ["chol"]}, "COLUMN=VALUE"),
        ({"features": "a,Y"}, "target cannot also be a feature"),
        ({"cv": 5}, "cannot go with --cv.*needs --strategy exact"),
        ({"mode": "vertical"}, "needs --id-column"),
        ({"mode": "vertical", "id_column": "id", "loss": "huber"}, "need each row's residual"),
    ],
)
def test_a_bad_option_gets_one_clear_message(options, message):
    with pytest.raises(InputError, match=message):
        make_job(target="y", **options)
