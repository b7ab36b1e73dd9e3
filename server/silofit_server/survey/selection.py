"""Which columns and rows a job uses, from the sites' catalogue."""

from collections.abc import Iterable

from silofit_common.console import Say, stay_quiet
from silofit_common.design.plan import Cleaning, Public, Selection
from silofit_common.errors import InputError
from silofit_common.formula.formula import Formula
from silofit_common.formula.tree import Expr, applied, constant
from silofit_common.formula.variables import Variable, variable_named
from silofit_common.job import Job, ranges
from silofit_common.limits import MAX_LABEL_CHARS, MAX_TERMS
from silofit_common.losses import LOSSES
from silofit_common.names import key, listing
from silofit_common.results.model import OFFSET
from silofit_server.survey.columns import Catalogue, shared_columns


def select(job: Job, catalogue: Catalogue, features: Iterable[str] | None, target: str | None, note: Say) -> Selection:
    """With `features` None, take every column that all the sites have. A party of a joined run takes its own part."""
    loss, catalogue = LOSSES[job.loss_name], catalogue.as_declared(job) if job.epsilon else catalogue
    selection = Selection(
        target=target,
        features=(),
        cleaning=Cleaning.of(job),
        match_ids=job.match_ids,
        missing="drop" if job.missing == "drop" and not job.describe else "mean",
        imputes=job.missing == "impute",
        needed=_needed(job, catalogue),
        test_fraction=job.test_fraction,
        seed=job.seed,
        id_column=job.id_of(catalogue.sites[0]) if job.joined else None,
        where=_condition(job, catalogue),
        weights=job.weights and _number(catalogue, job.weights, "The weights"),
        cluster=job.cluster_column and catalogue.everywhere(job.cluster_column),
        domain=loss.domain,
        public=Public(bounds=ranges(job.bounds), levels=job.declared_levels) if job.epsilon else None,
        guarded=bool(job.formula or job.cluster or loss.guarded or job.errors == "hc3" or job.by_site),
    )
    if job.describe:
        by = job.by_column and catalogue.everywhere(job.by_column)
        names = tuple(dict.fromkeys([*map(catalogue.everywhere, job.describe), *([by] if by else [])]))
        categorical = tuple(name for name in names if _is_category(job, catalogue, name, marked=name == by))
        return selection.but(target=None, features=names, categorical=categorical, by=by, describes=True)
    if formula := job.parsed():
        if formula.random and key(formula.group) != "site":
            raise InputError(
                f"Random effects are by site, as in (1 | site), and not by '{formula.group}'. For groups within "
                "sites, give --cluster."
            )
        dot = shared_columns(job, catalogue, note) if formula.has_dot else ()
        return _by_formula(job, catalogue, job.parsed(dot) or formula, selection)
    chosen = shared_columns(job, catalogue, note) if features is None else [catalogue.spelling(n) for n in features]
    if len(chosen) > MAX_TERMS:
        raise InputError(
            f"The job has {len(chosen):,} features, and the limit is {MAX_TERMS:,}. Choose with --features."
        )
    categorical = tuple(name for name in chosen if _is_category(job, catalogue, name))
    selection = selection.but(features=tuple(chosen), categorical=categorical)
    return _with_target(job, catalogue, selection, variable_named(target)) if target else selection


def _is_category(job: Job, catalogue: Catalogue, name: str, marked: bool = False) -> bool:
    name = catalogue.everywhere(name)
    if marked or key(name) in map(key, job.categorical):
        return True
    _refuse_dates(catalogue, name)
    numeric, text = (
        catalogue.having(name, "number"),
        catalogue.having(name, "text") + catalogue.having(name, "labelled"),
    )
    if text and numeric:
        raise InputError(
            f"Column '{name}' holds text at {listing(text)} but numbers at {listing(numeric)}. Code it the same way "
            "everywhere, with --recode at a client, or list it under --categorical."
        )
    return catalogue.is_category(name)


def _refuse_dates(catalogue: Catalogue, name: str) -> None:
    if dated := catalogue.having(name, "date"):
        raise InputError(
            f"Column '{name}' holds dates at {listing(dated)}. Turn them into a number, such as days since a start."
        )


def _number(catalogue: Catalogue, column: str, role: str, cure: str = "") -> str:
    """The codes behind value labels count as numbers."""
    _refuse_dates(catalogue, name := catalogue.everywhere(column))
    if text := catalogue.having(name, "text"):
        raise InputError(f"{role} '{name}' holds text at {listing(text)}. It must be a number.{cure}")
    return name


def _with_target(job: Job, catalogue: Catalogue, selection: Selection, response: Variable) -> Selection:
    tree = response.tree.respelled(catalogue.everywhere)
    name = tree.text if response.is_column else response.name
    in_words = tree.kind == "text" or (tree.op == "column" and (response.is_factor or catalogue.having(name, "text")))
    if selection.domain == "share" and (in_words or key(name) in map(key, job.categorical)):
        by_codes = tree.op == "column" and catalogue.having(name, "labelled")  # as R orders a labelled factor
        tree = applied("event", applied("+", tree, constant(0.0)) if by_codes else tree)
    elif response.is_column:
        cure = ' For a yes/no outcome, give --family binomial, or a formula such as I(y == "yes") ~ x.'
        return selection.but(target=_number(catalogue, name, "The target", cure))
    return selection.but(target=name, derived=(*selection.derived, (name, tree)))


def terms_at(job: Job, catalogue: Catalogue, formula: Formula) -> list[tuple[Variable, ...]]:
    """In a vertical run, those whose columns are this party's."""
    return [
        term
        for term in formula.terms
        if not job.joined or all(catalogue.having(column) for each in term for column in each.tree.columns)
    ]


def _by_formula(job: Job, catalogue: Catalogue, formula: Formula, selection: Selection) -> Selection:
    names, categorical, derived = dict[Variable, str](), list[str](), dict[str, Expr]()
    terms = terms_at(job, catalogue, formula)
    for variable in dict.fromkeys(each for term in terms for each in term):
        name, tree = formula.feature_of(variable), variable.tree.respelled(catalogue.everywhere)
        if variable.is_column and key(name) == key(tree.text):
            name = tree.text
        else:
            derived[name] = tree
        if tree.op == "column" and (variable.shape or variable.scale):
            if _is_category(job, catalogue, tree.text):
                raise InputError(f"{variable.name} needs a number, and '{tree.text}' is a category.")
        elif variable.is_factor or (variable.is_column and _is_category(job, catalogue, name)):
            categorical.append(name)
        names[variable] = name
    if formula.offset:
        derived[OFFSET] = formula.offset.respelled(catalogue.everywhere)
    if len(set(names.values())) > MAX_TERMS:
        raise InputError(f"The formula has over {MAX_TERMS:,} terms.")
    selection = selection.but(
        features=tuple(dict.fromkeys(names.values())),
        categorical=tuple(dict.fromkeys(categorical)),
        derived=tuple(derived.items()),
        crossed=tuple(dict.fromkeys(tuple(names[each] for each in term) for term in terms if len(term) > 1)),
    )
    return _with_target(job, catalogue, selection, formula.response) if selection.target else selection


def _needed(job: Job, catalogue: Catalogue) -> tuple[tuple[str, Expr], ...]:
    """What the models in --complete need of a row."""
    dot = shared_columns(job.model_copy(update={"formula": None, "target": ""}), catalogue, stay_quiet)
    trees: dict[str, Expr] = {}
    for formula in job.completed(dot):
        trees |= {
            each.feature if each.is_column else each.name: each.tree for each in (formula.response, *formula.variables)
        }
        trees |= {f"offset({formula.offset})"[:MAX_LABEL_CHARS]: formula.offset} if formula.offset else {}
    if len(trees) > MAX_TERMS:
        raise InputError(f"The models in --complete have over {MAX_TERMS:,} variables.")
    return tuple((name, tree.respelled(catalogue.everywhere)) for name, tree in trees.items())


def conditions_of(job: Job) -> tuple[Expr, ...]:
    condition = job.condition
    return () if condition is None else condition.args if condition.op == "&" else (condition,)


def _condition(job: Job, catalogue: Catalogue) -> Expr | None:
    """In a vertical run, the parts that are about this party's columns."""
    own = [each for each in conditions_of(job) if not job.joined or all(map(catalogue.having, each.columns))]
    return (applied("&", *own) if len(own) > 1 else own[0]).respelled(catalogue.everywhere) if own else None
