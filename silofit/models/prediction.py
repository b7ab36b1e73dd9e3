"""Scoring tables on one machine. Files are read just as a site reads them."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from silofit_client.design.cells import RowCells, unknown_levels
from silofit_client.design.ids import comparable_ids, distinct_ids
from silofit_client.design.rows import usable_column
from silofit_client.tables.column import flags
from silofit_client.tables.options import MISSING_MARKERS
from silofit_client.tables.reading import Source
from silofit_client.tables.table import Table
from silofit_common.arrays import Floats
from silofit_common.console import Say
from silofit_common.design.plan import Cleaning
from silofit_common.design.stored import plan_of
from silofit_common.errors import InputError
from silofit_common.losses.links import LINKS
from silofit_common.names import as_number, counted, key, listing, spell, suggestion
from silofit_common.protocol.request import local_faults
from silofit_common.results.model import ModelFile

FAR_SDS = 100


def warn(message: str) -> None:
    warnings.warn(message, stacklevel=5)


def read_for(model: ModelFile, source: Source, verbatim: Sequence[str] = ()) -> Table:
    """A table as the model's own sites saw theirs. A marker that the model knows as a level is one."""
    known = (level for levels in model.levels.values() for level in levels if level.lower() in (*MISSING_MARKERS, "."))
    source = replace(source, options=replace(source.options, not_missing=(*source.options.not_missing, *known)))
    return source.clean(source.read(verbatim), Cleaning.of(model.job.items()))


def tables_for(model: ModelFile, sources: Sequence[Source]) -> list[Table]:
    """The tables one after another, or for a vertical model joined by id onto the rows of the first."""
    if not model.needs_every_party or len(sources) == 1:
        return [read_for(model, source) for source in sources]
    id_column, matching = str(model.id_column), model.job.get("match_ids", "strict")
    joined, *others = (read_for(model, source, [id_column]) for source in sources)
    ids, unmatched = comparable_ids(joined, id_column, matching), np.zeros(len(joined), bool)
    for other in others:
        with local_faults(other.origin):
            found = pc.index_in(ids, distinct_ids(other, id_column, matching), skip_nulls=True)
        rows, absent = found.fill_null(0).to_numpy(), flags(found.is_null())
        columns = {name: column.take(rows).with_value(absent, "") for name, column in other.columns.items()}
        joined, unmatched = replace(joined, columns=columns | joined.columns), unmatched | absent
    cure = " Ids are compared as text, so 007 is not 7, unless you give --match-ids loose." * (matching == "strict")
    if unmatched.all():
        raise InputError(f"No id of {joined.origin} is in all the other files.{cure}")
    notes = [f"{joined.origin}: {counted(int(unmatched.sum()), 'id')} cannot be found in the other files.{cure}"]
    return [replace(joined, unmatched=unmatched, notes=(*joined.notes, *notes * bool(unmatched.any())))]


def terms_of(model: ModelFile, table: Table, say: Say, unseen_as_reference: bool = False) -> Floats:
    if model.needs_every_party and (absent := [name for name in model.columns if name not in table]):
        raise InputError(
            f"No file has the column '{absent[0]}'. This model needs a file from each of {listing(model.sites)}."
        )
    plan = plan_of(model)
    with local_faults(table.origin):
        columns = {
            name: usable_column(table, table[name].name, name in plan.levels) for name in plan.selection.features
        }
    terms, lacking = plan.block(RowCells(columns, np.arange(len(table)))), np.zeros(len(table), bool)
    for column in columns.values() if plan.selection.missing == "drop" else ():
        lacking |= column.is_missing
    terms[lacking] = np.nan
    if gaps := int(lacking.sum()):
        causes = listing(name for name, column in columns.items() if column.is_missing.any())
        say(f"{table.origin}: {counted(gaps, 'row')} cannot be scored for a missing value in {causes}.")
    for values, (name, term) in zip(terms.T, model.terms.items(), strict=True):
        if term.sd and (far := np.count_nonzero(np.abs(values - term.mean) > FAR_SDS * term.sd)) and term.level is None:
            say(
                f"{table.origin}: {counted(int(far), 'row')} with '{name}' over {FAR_SDS} sds from its mean. "
                "Is it a missing code?"
            )
    if table.unmatched is not None:
        terms[table.unmatched] = np.nan
    for name in () if unseen_as_reference else sorted(columns.keys() & model.levels.keys()):
        if (unseen := unknown_levels(columns[name], model.levels[name])).any():
            terms[unseen] = np.nan
            say(
                f"{table.origin}: {counted(int(unseen.sum()), 'row')} cannot be scored, because column "
                f"'{name}' has a level that "
                f"training never saw, such as '{columns[name].cell(int(unseen.argmax()))}'. It knows "
                f"{listing(model.levels[name])}."
            )
    return terms


def site_of(model: ModelFile, site: str) -> str:
    for name in model.site_intercepts or model.sites:
        if key(name) == key(site):
            return name
    raise InputError(
        f"The model has no site '{site}'.{suggestion(site, model.sites)} Its sites are {listing(model.sites)}."
    )


def intercept_for(model: ModelFile, site: str | None) -> float:
    """With site effects and no site, this is the mean of the sites' intercepts, weighted by their rows."""
    return model.intercept if site is None else (model.site_intercepts or {}).get(site_of(model, site), model.intercept)


def predict(model: ModelFile, terms: Floats, site: str | None) -> Floats:
    if model.link not in LINKS:
        raise InputError(f"The model has the {model.link} link, which this silofit does not know. Upgrade silofit.")
    eta = terms @ np.array(list(model.coefficients.values())) + intercept_for(model, site)
    return np.asarray(LINKS[model.link].to_mean(eta))


def interval_reach(model: ModelFile, terms: Floats, level: float, site: str | None) -> Floats:
    """Half the width of each row's prediction interval."""
    from scipy.special import stdtrit

    inference = model.inference
    if not 0 < level < 1:
        raise InputError("The level of an interval is between 0 and 1, such as 0.95.")
    if inference is None or model.df_resid is None:
        raise InputError(f"This model gives no prediction intervals: {model.no_inference_reason}.")
    if inference.kind != "classical":
        raise InputError("Prediction intervals need normal errors of one size, which Huber and HC1 fits do not assume.")
    if None in (model.standard_errors or {}).values():
        raise InputError("This model gives no prediction intervals: some of its columns are linearly dependent.")
    if model.site_intercepts and site is None:
        raise InputError("With site effects, a prediction interval is for one site. Name it with --site.")
    if not model.job.get("no_intercept"):
        own = [name == site_of(model, str(site)) for name in model.site_intercepts] if model.site_intercepts else [True]
        terms = np.hstack([np.tile(own, (len(terms), 1)), terms - [term.mean for term in model.terms.values()]])
    variance = inference.sigma**2 + np.einsum("ij,ij->i", terms @ np.array(inference.centred_covariance), terms)
    return np.asarray(stdtrit(model.df_resid, (1 + level) / 2) * np.sqrt(variance))


def cells_of(source: Source) -> dict[str, list[str]]:
    """A table's cells for writing out: as they were, but with decimal commas and the like in plain form."""
    source = replace(source, options=replace(source.options, recode=(), multiply=()))
    table = source.read()
    verbatim = source.read(table.names)
    cells = {}
    for name, column in table.columns.items():
        spelled = verbatim.columns[name].words if name in verbatim.columns else None
        spelled = column.words if column.coded is not None else spelled
        texts = (spelled or pa.nulls(len(table), pa.string())).to_pylist()
        numbers = column.numbers.tolist()
        cells[column.name] = [
            text or "" if number != number or column.problem or as_number(text or "") == number else spell(number)
            for text, number in zip(texts, numbers, strict=False)
        ]
    return cells


def scored_rows(
    model: ModelFile, sources: Sequence[Source], site: str | None, level: float | None, say: Say
) -> Iterator[Sequence[object]]:
    """A header, and then each input row with its prediction."""
    tables = tables_for(model, sources)
    if model.site_intercepts and site is None:
        say("The model has an intercept for each site. Without --site, their mean is used.")
    added = ["prediction", *(("lower", "upper") if level is not None else ())]
    blocks, names = [], dict[str, str]()
    for source, table in zip(sources, tables, strict=False):
        remarks = (
            f"{table.origin}, column '{c}': {each}." for c in model.columns if c in table for each in table[c].remarks
        )
        for note in (*table.notes, *remarks):
            say(note)
        terms = terms_of(model, table, say)
        scores = [predict(model, terms, site)]
        if level is not None:
            reach = interval_reach(model, terms, level, site)
            scores += [scores[0] - reach, scores[0] + reach]
        cells = cells_of(source)
        names |= {
            key(name): f"input {name}" if key(name) in added else name for name in cells if key(name) not in names
        }
        blocks.append(({key(name): column for name, column in cells.items()}, np.column_stack(scores).tolist()))
    yield [*names.values(), *added]
    for cells, rows in blocks:
        for row, numbers in enumerate(rows):
            yield [
                *(cells[name][row] if name in cells else "" for name in names),
                *("" if np.isnan(n) else n for n in numbers),
            ]
