"""Which level of a status is the event, and which means censored. The data or the study states it, or the run stops.

docs/survival.md has the rule. The alphabet never states anything.
"""

from collections.abc import Iterator, Mapping, Sequence

from silofit_common.design.selection import Selection
from silofit_common.errors import InputError
from silofit_common.formula.status import CENSORED, CENSORING_WORDS, NO_AND_YES, NO_EVENT_WORDS, UNSEEN
from silofit_common.formula.tree import Expr
from silofit_common.formula.variables import Variable
from silofit_common.formula.wording import condition_in_words
from silofit_common.names import as_number, find_level, key, listing
from silofit_common.spec.analyses import Fitting, SurvivalCurves
from silofit_common.statistics.survey import Declaration
from silofit_server.survey.disagreements import unmatched_everywhere
from silofit_server.survey.levels import as_labels, reference_level, shared_levels, stored_orders

Declared = Mapping[str, Declaration]


def censoring_and_causes(analysis: Fitting, selection: Selection, declared: Declared) -> tuple[str, ...]:
    """Return the level that means censored, and then the event or the competing causes."""
    name = str(selection.target)
    [status] = selection.trees[name].args
    [written] = analysis.model.formula.response.tree.args
    variable = Variable(str(written), str(written), status)
    found = shared_levels(analysis, name, declared, variable.order)
    _check_one_coding(name, status, declared)
    if analysis.model.censored is not None and status.kind == "text":
        _check_censored_levels(analysis.model.censored, written, found, declared)
        censored: str | None = CENSORED
    elif status.op == "column" and (reference := reference_level(analysis, status.text, found, variable)):
        censored = reference
    else:
        censored = level_stated_as_no(name, variable, found, declared, is_status=True)
    if censored is None:
        raise _not_stated(written, found, analysis)
    censored = find_level(censored, found) or censored
    causes = [level for level in found if level != censored]
    if not causes:
        raise _no_events(status, declared)
    if len(causes) > 1 and not analysis.keeps_causes:
        raise _not_stated(written, found, analysis)
    if len(causes) == 1 and analysis.model.loss.outcome.has_causes:
        raise InputError(
            f"Nothing competes with the event: the status {written} has only {listing(found)}. Give --family cox.",
            for_sites="Nothing competes with the event.",
        )
    return censored, *_with_the_event_first(analysis, status, causes)


def level_stated_as_no(
    name: str, variable: Variable, found: Sequence[str], declared: Declared, is_status: bool = False
) -> str | None:
    """Return the level that the formula or the data state to mean no, if any, even if no row has it."""
    if variable.order:
        return as_labels(variable.order, next(iter(variable.tree.columns)), declared)[0]
    words = set(map(key, found))
    stated = _by_codes(variable.tree, found, declared, is_status) or _by_stored_order(name, declared)
    stated = stated or next((no for no, yes in NO_AND_YES if words <= {no, yes} and no != "0"), None)
    if stated is None and (no_events := [level for level in found if key(level) in NO_EVENT_WORDS]):
        # Beside "alive", a third word may be another cause, or another way of being censored.
        stated = no_events[0] if len(found) <= 2 or key(no_events[0]) in CENSORING_WORDS else None
    if stated is not None and (words - {key(stated)}) & set(NO_EVENT_WORDS):
        return None  # as where 1 is "dead" and 2 is "alive"
    return stated


def _by_codes(tree: Expr, found: Sequence[str], declared: Declared, is_status: bool) -> str | None:
    """Return the code that means no: 0, or as in R the 1 of a status that is 1 or 2."""
    tree = tree.args[0] if tree.op == "factor" else tree
    if tree.kind == "truth":
        return "FALSE"
    labels = _labels_by_code(tree, declared)
    if labels is None:
        return None
    if 0 in labels and find_level(labels[0], found):
        return labels[0]
    numbers = [as_number(level) for level in found]
    if None in numbers:
        return None
    # The whole column tells its coding, where a filter leaves only one level.
    codes = {*numbers, *map(as_number, levels_of_the_column(tree, declared))}
    if 0 in codes or codes == {1}:
        return "0"
    return "1" if is_status and codes <= {1, 2} else None


def _labels_by_code(tree: Expr, declared: Declared) -> dict[float, str] | None:
    """Return the value labels of a column. None if the sites give one code to different labels."""
    labels: dict[float, str] = {}
    for each in declared.values():
        vocabulary = each.vocabularies.get(tree.text) if tree.op == "column" else None
        for label, code in vocabulary.codes.items() if vocabulary else ():
            if key(labels.setdefault(code, label)) != key(label):
                return None
    return labels


def _by_stored_order(name: str, declared: Declared) -> str | None:
    """Return the first level, if every file that stores an order has the same one first."""
    firsts = {key(order[0]): order[0] for order in stored_orders(name, declared) if order and order[0] != UNSEEN}
    return next(iter(firsts.values())) if len(firsts) == 1 else None


def levels_of_the_column(tree: Expr, declared: Declared) -> list[str]:
    """Return the common levels of the tree's one column, in all of its rows and before any recoding."""
    columns = tree.columns if len(tree.columns) == 1 else []
    vocabularies = (each.vocabularies.get(column) for each in declared.values() for column in columns)
    return list({key(level): level for each in vocabularies if each for level in each.levels}.values())


def _check_one_coding(name: str, status: Expr, declared: Declared) -> None:
    """Refuse a status that is 0 or 1 at some sites, and 1 or 2 at others."""
    levels = {site: set(each.levels.get(name, ())) for site, each in declared.items()}
    from_0 = [site for site, own in levels.items() if own == {"0", "1"}]
    from_1 = [site for site, own in levels.items() if own == {"1", "2"}]
    if from_0 and from_1 and not any({"0", "2"} <= own for own in levels.values()):
        raise InputError(
            f"The status {status} is 0 or 1 at {listing(from_0)}, and 1 or 2 at {listing(from_1)}. Give the clients "
            f"of the second kind --recode {status}:1=0 --recode {status}:2=1.",
            for_sites=f"The sites code the status {status} differently.",
        )


def _check_censored_levels(censored: Sequence[str], status: Expr, found: Sequence[str], declared: Declared) -> None:
    """Refuse a misspelt level, whose rows would be events. Under guards, a rare level cannot be told from none."""
    unmatched = unmatched_everywhere(declared) if all(each.min_count == 1 for each in declared.values()) else []
    unknown = [level for level in censored if f'{status} == "{level}"' in unmatched]
    if unknown or (censored and CENSORED not in found):
        raise InputError(
            f"--censored names {listing(unknown or censored)}, which no row has. The other levels of {status} are "
            f'{listing(level for level in found if level != CENSORED)}. If nobody is censored, give --censored "".',
            for_sites="--censored names a level that no row has.",
        )


def _with_the_event_first(analysis: Fitting, status: Expr, causes: list[str]) -> list[str]:
    """Return the causes with that of --event first. The other levels compete with it."""
    if analysis.model.event is None or status.kind == "truth":
        return causes
    if (event := find_level(analysis.model.event, causes)) is None:
        raise InputError(
            f"--event names '{analysis.model.event}', and the levels that are not censored are {listing(causes)}.",
            for_sites="--event names a level that no row has.",
        )
    return [event, *(cause for cause in causes if cause != event)]


def _no_events(status: Expr, declared: Declared) -> InputError:
    finding = f"no row has {condition_in_words(status)}" if status.kind == "truth" else "every row is censored"
    levels = levels_of_the_column(status, declared)
    about = f" '{status.columns[0]}' has the levels {listing(levels)}." if levels else ""
    return InputError(
        f"There are no events: {finding}.{about} Check the status and the filter.", for_sites="There are no events."
    )


def _not_stated(status: Expr, found: Sequence[str], analysis: Fitting) -> InputError:
    possible = [level for level in found if key(level) not in NO_EVENT_WORDS] or found
    choices = " or ".join(f'--event "{level}"' for level in possible[:8])
    if analysis.model.loss.outcome.has_causes:
        return InputError(
            f"The status {status} has the levels {listing(found)}, which do not say who is censored. Name those "
            'levels, as in --censored "A,B". In a study file, that is the line censored = "A,B". The others compete.',
            for_sites=f"The levels of the status {status} do not say who is censored.",
        )
    cure = f'Name the event, with {choices}. In a study file, that is the line event = "LEVEL".'
    if len(found) > 2:
        cure += " The other levels then count as censored."
    if isinstance(analysis, SurvivalCurves):
        cure += ' For competing causes, name the censored levels instead, as in --censored "A,B", or --censored "".'
    return InputError(
        f"The status {status} has the levels {listing(found)}, which do not say what the event is. {cure}",
        for_sites=f"The levels of the status {status} do not say what the event is.",
    )


def other_endings(analysis: Fitting, selection: Selection, declared: Declared) -> list[str]:
    """Return the other levels of a column of three or more that has the event, unless the study says what they mean.

    They may be competing causes, after which the event can no longer happen.
    """
    [status] = selection.trees[str(selection.target)].args
    stated = *(analysis.model.censored or ()), *(analysis.model.competing or ())
    found = []
    for test in _tests_for_the_event(status):
        others = [level for level in levels_of_the_column(test, declared) if not find_level(level, test.labels)]
        if len(others) > 1:
            found += [level for level in others if not (_means_no_event(level) or find_level(level, stated))]
    return list(dict.fromkeys(found))


def _tests_for_the_event(status: Expr) -> Iterator[Expr]:
    """Yield the tests for levels that a row must pass to be an event, as in ifelse(cause == 1 & days <= 600, 1, 0)."""
    if status.op in ("is", "%in%"):
        if not any(map(_means_no_event, status.labels)):
            yield status
    elif status.op == "ifelse":
        condition, if_so, otherwise = status.args
        yield from _tests_for_the_event(otherwise if if_so.text == CENSORED else condition)
    elif status.op in ("&", "*", "as.numeric"):
        for each in status.args:
            yield from _tests_for_the_event(each)


def _means_no_event(level: str) -> bool:
    return key(level) in (*NO_EVENT_WORDS, "0")
