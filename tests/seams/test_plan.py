"""The contract of a Term, and of the plan that builds a design from terms."""

import numpy as np
import pytest

import silofit
from silofit_client.rows import matrix, selected
from silofit_client.rows.cells import RowCells
from silofit_client.tables.reading import Source
from silofit_common.design.outcome import NumericOutcome
from silofit_common.design.plan import Plan
from silofit_common.design.selection import Selection
from silofit_common.design.terms import TERMS, Curve, Interaction, Level, Number
from support.outside import Product

AGE, WEST = Number(column="age"), Level(column="ward", level="west")
EXAMPLES = {
    "number": (AGE, lambda table: table.age),
    "level": (WEST, lambda table: (table.ward == "west").where(table.ward.notna())),
    "interaction": (
        Interaction(parts=(WEST, AGE)),
        lambda table: (table.age * (table.ward == "west")).where(table.ward.notna()),
    ),
    "curve": (
        Curve(column="age", label="hinge", unit=2.0, breaks=(50.0,), pieces=((50.0, 0.0, 0.0), (50.0, 2.0, 0.0))),
        lambda table: (table.age - 50).clip(lower=0),
    ),
    "product": (
        Product(parts=(AGE, WEST)),
        lambda table: (table.age * (table.ward == "west")).where(table.ward.notna()),
    ),
}
SELECTION = Selection(outcome=NumericOutcome(name="y"), features=("age", "ward"), categorical=("ward",))


def test_every_kind_of_term_has_an_example():
    assert EXAMPLES.keys() == TERMS.keys()


@pytest.mark.parametrize("kind", EXAMPLES)
def test_a_term_crosses_the_wire_and_gives_its_column_in_any_blocks(sites, kind):
    (term, oracle), table = EXAMPLES[kind], sites["site0"]
    table.loc[:3, "age"] = table.loc[2:6, "ward"] = None
    plan = Plan.unscaled(SELECTION, (term,), {"ward": ("east", "west")}).but(fill=[7.0], centre=[1.0], scale=[2.0])
    arrived, columns = Plan.model_validate_json(plan.wire), Source(table).read().columns
    blocks = [arrived.block(RowCells(columns, each)) for each in np.array_split(np.arange(len(table)), 7)]
    assert arrived.terms == (term,)
    np.testing.assert_array_equal(
        np.vstack(blocks).T, [np.ones(len(table)), (oracle(table).astype(float).fillna(7) - 1) / 2]
    )
    with pytest.raises(ValueError, match="not among the selected columns"):
        plan.but(selection=SELECTION.but(features=("dose",)))


@pytest.mark.parametrize(
    "job",
    [
        {"strategy": "exact", "errors": "hc1", "site_effects": True, "test_fraction": 0.2},
        {"strategy": "exact", "loss": "huber", "delta": 1.0},
        {"strategy": "exact", "cv": 3, "scaling": "minmax"},
        {"strategy": "fedsvrg", "rounds": 3},
    ],
)
def test_a_design_that_is_never_held_whole_gives_the_same_model(sites, job, monkeypatch):
    whole = silofit.fit(sites, "y", **job)
    monkeypatch.setattr(matrix, "MOST_KEPT_CELLS", -1)
    monkeypatch.setattr(
        matrix, "block_slices", lambda count, width: (slice(n, n + 25) for n in range(0, count or 1, 25))
    )
    monkeypatch.setattr(selected, "ROWS_AT_ONCE", 40)
    if job["strategy"] == "exact":
        monkeypatch.delattr(matrix.Design, "whole")
    model = silofit.fit(sites, "y", **job)
    assert model.coefficients == pytest.approx(whole.coefficients, rel=1e-12)
    assert (model.standard_errors or {}) == pytest.approx(whole.standard_errors or {}, rel=1e-12)
    assert model.residuals.counts == whole.residuals.counts
