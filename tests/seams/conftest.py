import pytest

from silofit_client.answers import ANSWERS, answers
from silofit_client.answers.answer import FOOTPRINTS
from silofit_client.answers.footprint import over_the_rows
from silofit_common.design.terms import TERMS
from silofit_common.likelihoods import LOSSES
from support import outside


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    for registry in (LOSSES, TERMS):
        monkeypatch.setattr(registry, "data", dict(registry.data))
    LOSSES.register("counts", outside.Counts)
    TERMS.register("product", outside.Product)
    answers(outside.Cubes, over_the_rows)(outside.cubes)
    yield
    del ANSWERS[outside.Cubes]
    FOOTPRINTS.pop(outside.Cubes, None)
