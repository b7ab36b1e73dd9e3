"""Which columns and rows an analysis uses, from the sites' catalogue. A party of a joined run takes its own part."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from silofit_common.console import Say, stay_quiet
from silofit_common.design.selection import OFFSET, ROW_WEIGHTS, ForJoin, ForModel, ForTable, Selection
from silofit_common.errors import InputError
from silofit_common.formula.dates import HOW_TO_USE_DATES
from silofit_common.formula.formula import Formula
from silofit_common.formula.propensity import as_it_is, unfitted_weights
from silofit_common.formula.status import is_level, with_censoring
from silofit_common.formula.tree import FUNCTIONS, Expr, applied, column_named, constant
from silofit_common.formula.variables import Variable
from silofit_common.limits import MAX_LABEL_CHARS, MAX_TERMS
from silofit_common.names import key, listing
from silofit_common.spec.analyses import Analysis, Describe, Fitting
from silofit_common.spec.meaning import tree_meaning
from silofit_server.survey.columns import Catalogue, shared_columns
from silofit_server.survey.shapes import features_of
from silofit_server.survey.types import with_settled_types


def select_description(analysis: Describe, catalogue: Catalogue) -> Selection:
    catalogue = _as_the_analysis_sees_it(analysis, catalogue)
    by = catalogue.everywhere(analysis.by_column) if analysis.by_column else None
    names = tuple(dict.fromkeys(map(catalogue.everywhere, analysis.own_columns)))
    categorical = tuple(name for name in names if name == by or _is_category(analysis, catalogue, name))
    selection = _rows(analysis, catalogue).but(
        features=names, categorical=categorical, missing="mean", made_for=ForTable(by=by)
    )
    return with_settled_types(analysis, catalogue, _with_propensity_weights(analysis, catalogue, selection))


def select_model(analysis: Fitting, catalogue: Catalogue, note: Say, with_outcome: bool = True) -> Selection:
    catalogue = _as_the_analysis_sees_it(analysis, catalogue)
    model = analysis.model
    formula = model.formula
    cluster = model.cluster_column or model.random_group
    if formula.has_dot:
        formula = formula.with_dot(shared_columns(analysis, catalogue, analysis.reserved_columns, note))
    selection = _rows(analysis, catalogue).but(
        missing="drop" if model.missing == "drop" else "mean",
        imputes=model.missing == "impute",
        test_fraction=model.test_fraction,
        cluster=catalogue.everywhere(cluster) if cluster else None,
        clusters_have_effects=model.random_group is not None,
        clusters_are_correlated=model.correlation is not None,
    )
    selection = _with_row_weights(catalogue, _with_features(analysis, catalogue, selection, formula), model.row_weights)
    selection = _with_outcome(analysis, catalogue, selection) if with_outcome else selection
    return with_settled_types(analysis, catalogue, _with_propensity_weights(analysis, catalogue, selection))


def select_by_group(analysis: Fitting, catalogue: Catalogue, note: Say) -> Selection:
    """Return the selection of curves or rates. A column that makes groups is a category, even if it holds numbers."""
    model = analysis.model
    terms = tuple((replace(each, is_factor=True),) for each in model.formula.variables)
    grouped = replace(model, formula=replace(model.formula, terms=terms))
    return select_model(replace(analysis, model=grouped), catalogue, note)


def _as_the_analysis_sees_it(analysis: Analysis, catalogue: Catalogue) -> Catalogue:
    return catalogue.as_declared(analysis.noise.public) if analysis.noise else catalogue


def _rows(analysis: Analysis, catalogue: Catalogue) -> Selection:
    id_column = analysis.id_of(catalogue.sites[0])
    return Selection(
        made_for=ForJoin(id_column=id_column) if id_column else ForModel(),
        features=(),
        cleaning=analysis.cleaning,
        where=_condition(analysis, catalogue),
        needed=_needed(analysis, catalogue),
        seed=analysis.seed,
        public=analysis.noise.public if analysis.noise else None,
    )


def _is_category(analysis: Analysis, catalogue: Catalogue, name: str) -> bool:
    name = catalogue.everywhere(name)
    if key(name) in map(key, (*analysis.categorical, *analysis.cleaning.codes)):
        return True
    _refuse_dates(catalogue, name)
    return catalogue.is_category(name)


def _refuse_dates(catalogue: Catalogue, name: str) -> None:
    if dated := catalogue.having(name, "date"):
        raise InputError(f"Column '{name}' holds dates at {listing(dated)}. {HOW_TO_USE_DATES}.")


def _number(catalogue: Catalogue, column: str, role: str, cure: str = "") -> str:
    """Return the spelling of a column that must hold numbers. The codes behind value labels count as numbers."""
    _refuse_dates(catalogue, name := catalogue.everywhere(column))
    if text := catalogue.having(name, "text"):
        raise InputError(f"{role} '{name}' holds text at {listing(text)}. It must be a number.{cure}")
    return name


def _with_outcome(analysis: Fitting, catalogue: Catalogue, selection: Selection) -> Selection:
    response = analysis.model.formula.response
    kind = analysis.model.loss.outcome
    tree = response.tree.respelled(catalogue.everywhere)
    name = tree.text if response.is_column else response.name
    if kind.is_timed:
        status = applied("place", _status_as_stated(analysis, tree.args[0]))
        return _with_time_to_event(analysis, catalogue, selection.with_tree(name, status))
    if analysis.model.event is not None:
        return selection.with_tree(name, is_level(tree, analysis.model.event)).but(outcome=kind(name=name))
    if kind.is_ordered or kind.is_unordered:
        return selection.but(outcome=kind(name=name), derived=(*selection.derived, (name, applied("place", tree))))
    is_column = tree.op == "column"
    has_words = catalogue.having(name, "text") or catalogue.having(name, "labelled")
    in_words = tree.kind == "text" or (is_column and (response.is_factor or has_words))
    if kind.is_yes_or_no and (in_words or key(name) in map(key, analysis.categorical)):
        tree = applied("event", tree)
    elif response.is_column:
        family = "" if analysis.joined else "--family binomial, or "
        cure = f' For a yes/no outcome, give {family}a formula such as I(y == "yes") ~ x.'
        return selection.but(outcome=kind(name=_number(catalogue, name, "The target", cure)))
    return selection.but(outcome=kind(name=name), derived=(*selection.derived, (name, tree)))


def _status_as_stated(analysis: Fitting, status: Expr) -> Expr:
    """Return the status under --event and --censored. Unless it keeps the causes, all others are censored."""
    model = analysis.model
    if status.kind == "truth" and model.event is None and "true" in map(key, model.censored or ()):
        return is_level(status, "FALSE")
    is_one_event = status.kind == "truth" or (model.event is not None and not analysis.keeps_causes)
    if model.censored is not None and not is_one_event:
        return with_censoring(status, model.censored)
    return status if model.event is None or model.loss.outcome.has_causes else is_level(status, model.event)


def _with_time_to_event(analysis: Fitting, catalogue: Catalogue, selection: Selection) -> Selection:
    formula = analysis.model.formula
    derived = selection.trees.copy()

    def named(variable: Variable) -> str:
        tree = variable.tree.respelled(catalogue.everywhere)
        if tree.op == "column":
            return tree.text
        derived[variable.name] = tree
        return variable.name

    for each in formula.times:
        if each.is_column:
            _number(catalogue, each.feature, "The time")
    *start, stop = map(named, formula.times)
    strata = tuple(map(named, formula.strata))
    if numbers := [name for name in strata if name in selection.features and name not in selection.categorical]:
        raise InputError(
            f"'{numbers[0]}' makes the strata, so it is a category. Write factor({numbers[0]}) in the terms."
        )
    own: dict[str, Any] = {"stop": stop, "start": next(iter(start), None), "strata": strata}
    return selection.but(
        outcome=analysis.model.loss.outcome(name=formula.response.name, **own),
        categorical=tuple(dict.fromkeys([*selection.categorical, *strata])),
        derived=tuple(derived.items()),
    )


def _with_row_weights(catalogue: Catalogue, selection: Selection, tree: Expr | None) -> Selection:
    if tree is None:
        return selection
    if tree.op == "column":
        return selection.but(row_weights=_number(catalogue, tree.text, "The weights"))
    derived = ROW_WEIGHTS, tree.respelled(catalogue.everywhere)
    return selection.but(row_weights=ROW_WEIGHTS, derived=(*selection.derived, derived))


def _with_propensity_weights(analysis: Analysis, catalogue: Catalogue, selection: Selection) -> Selection:
    """Add the weights without their fit, which comes later. The variables are in one order, however it is spelled."""
    if analysis.propensity is None:
        return selection
    source = analysis.propensity.source
    theirs = select_model(source, catalogue, stay_quiet)

    def tree_of(name: str) -> Expr:
        tree = theirs.trees.get(name) or column_named(name)
        return applied("factor", tree) if name in theirs.categorical and tree.op == "column" else tree

    trees = {each: tree_of(name) for each, name in features_of(source.model.formula, theirs).items()}
    variables = sorted(set(trees.values()), key=lambda tree: tree_meaning(as_it_is(tree)))
    terms = [[(trees[each], each.shape is not None) for each in term] for term in source.model.formula.terms]
    treatment = tree_of(str(theirs.target))
    if (treated := analysis.propensity.treated) is not None:
        treatment = is_level(source.model.formula.response.tree.respelled(catalogue.everywhere), treated)
    weights = unfitted_weights(analysis.propensity.estimand, treatment, variables, terms)
    return selection.with_tree(ROW_WEIGHTS, weights).but(row_weights=ROW_WEIGHTS)


def _is_here(analysis: Analysis, catalogue: Catalogue, trees: Iterable[Expr]) -> bool:
    """Return whether this party of a joined run has the columns. Horizontal sites must all have them."""
    return not analysis.joined or all(catalogue.having(column) for tree in trees for column in tree.columns)


def _with_features(analysis: Fitting, catalogue: Catalogue, selection: Selection, formula: Formula) -> Selection:
    terms = [term for term in formula.terms if _is_here(analysis, catalogue, (each.tree for each in term))]
    names: dict[Variable, str] = {}
    categorical = []
    derived = {}
    for variable in dict.fromkeys(each for term in terms for each in term):
        name = formula.feature_of(variable)
        tree = variable.tree.respelled(catalogue.everywhere)
        if variable.is_column and key(name) == key(tree.text):
            name = tree.text
        else:
            derived[name] = tree
        if tree.op == "column" and (variable.shape or variable.scale):
            if _is_category(analysis, catalogue, tree.text):
                raise InputError(f"{variable.name} needs a number, and '{tree.text}' is a category.")
        elif variable.is_factor or (variable.is_column and _is_category(analysis, catalogue, name)):
            categorical.append(name)
        names[variable] = name
    if formula.offset:
        derived[OFFSET] = formula.offset.respelled(catalogue.everywhere)
    if len(set(names.values())) > MAX_TERMS:
        raise InputError(f"The formula has over {MAX_TERMS:,} terms.")
    return selection.but(
        features=tuple(dict.fromkeys(names.values())),
        categorical=tuple(dict.fromkeys(categorical)),
        derived=tuple(derived.items()),
        crossed=tuple(dict.fromkeys(tuple(names[each] for each in term) for term in terms if len(term) > 1)),
    )


def _needed(analysis: Analysis, catalogue: Catalogue) -> tuple[tuple[str, Expr], ...]:
    """Return what other models need of a row.

    Those in --complete share only their missing cells. A row in which one of their expressions is undefined, as log(0)
    is, may be outside that model's filter, and says nothing against this analysis.
    """
    trees: dict[str, Expr] = {}
    for formula in analysis.complete:
        for name, tree in _expressions_of(analysis, catalogue, formula).items():
            trees |= _missing_cells_of(name, tree)
    for formula in (analysis.rows_of or ()) if isinstance(analysis, Fitting) else ():
        trees |= _expressions_of(analysis, catalogue, formula)
    if len(trees) > MAX_TERMS:
        raise InputError(f"The models in --complete have over {MAX_TERMS:,} variables.")
    return tuple((name, tree.respelled(catalogue.everywhere)) for name, tree in trees.items())


def _expressions_of(analysis: Analysis, catalogue: Catalogue, formula: Formula) -> dict[str, Expr]:
    if formula.has_dot:
        outcome = [column for each in formula.outcome_variables for column in each.tree.columns]
        reserved = set(map(key, [analysis.id_column or "", *outcome]))
        formula = formula.with_dot(shared_columns(analysis, catalogue, reserved, stay_quiet))
    variables = (*formula.outcome_variables, *formula.variables)
    trees = {each.feature if each.is_column else each.name: each.tree for each in variables}
    return trees | ({f"offset({formula.offset})"[:MAX_LABEL_CHARS]: formula.offset} if formula.offset else {})


def _missing_cells_of(name: str, tree: Expr) -> dict[str, Expr]:
    """Return trees that lack a value just where a missing cell leaves this one without."""
    if not any(_can_be_undefined(each) for each in tree.walk()):
        return {name: tree}
    columns = {column: column_named(column) for column in tree.columns}
    if not any(each.op in ("is.na", "ifelse", "%in%", "&", "|") for each in tree.walk()):
        return columns
    gaps = [applied("is.na", each) for each in columns.values()]
    lacks = applied("&", applied("is.na", tree), applied("|", *gaps) if len(gaps) > 1 else gaps[0])
    return {name: applied("ifelse", lacks, Expr(op="NA"), constant(0.0))}


def _can_be_undefined(part: Expr) -> bool:
    """Return whether the operation can leave a row without a value, though its operands have one."""
    return part.op in (*FUNCTIONS, "/", "^", "cut", "NA") or (part.op == "factor" and bool(part.labels))


def parts_of_filter(analysis: Analysis) -> tuple[Expr, ...]:
    """Return the conditions that it joins with &."""
    if analysis.where is None:
        return ()
    return analysis.where.args if analysis.where.op == "&" else (analysis.where,)


def _condition(analysis: Analysis, catalogue: Catalogue) -> Expr | None:
    parts = [each for each in parts_of_filter(analysis) if _is_here(analysis, catalogue, [each])]
    if not parts:
        return None
    return (applied("&", *parts) if len(parts) > 1 else parts[0]).respelled(catalogue.everywhere)
