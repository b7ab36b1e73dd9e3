"""The methods paragraph of a study, which states what was run."""

from collections.abc import Collection, Mapping
from functools import singledispatch
from importlib.metadata import version

from silofit_common.maths.accounting import cost_of, epsilon_of
from silofit_common.names import counted, joined_by_and
from silofit_common.results.curves import Curves
from silofit_common.results.description import Description
from silofit_common.results.model import ModelFile
from silofit_common.results.result import Result
from silofit_common.spec.study import Study
from silofit_server.report.sentences import ERROR_NAMES, ingredients


def methods(study: Study, results: Mapping[str, Result], failed: Collection[str]) -> str:
    sites = {site for each in results.values() for site in each.sites}
    sentences = [
        f"The rows stayed at the {counted(len(sites), 'site')}, which sent sums over them to a coordinating server "
        f"(silofit {version('silofit')})."
    ]
    masked = [name for name, each in results.items() if each.secure]
    if masked:
        which = "" if len(masked) == len(results) else f" in {joined_by_and(masked)}"
        sentences.append(f"Secure aggregation{which} showed the server only the totals of those sums.")
    elif results:
        sentences.append("The sums were not masked.")
    if (private := [each.privacy for each in results.values() if each.privacy]) and study.guarantee:
        epsilon = epsilon_of(sum(cost_of(each.epsilon, each.delta) for each in private), study.guarantee[1])
        together = {
            "epsilon": max(epsilon, study.guarantee[0]),
            "honest_sites": max(each.honest_sites for each in private),
        }
        sentences.append(f"The analyses shared one budget. {private[0].model_copy(update=together).in_words()}")
    if study.same_rows:
        sentences.append(
            "Analyses that drop incomplete rows used only the rows that were complete for every such model."
        )
    for name, each in results.items():
        sentences += _what_was_done(each, name)
    return " ".join([*sentences, *([f"{joined_by_and(map(repr, failed))} did not finish."] if failed else [])])


def _rows(result: Result) -> str:
    options = result.options
    text = ("about " if result.privacy else "") + counted(result.rows, "row")
    if options.where:
        text += f" with {options.where}"
    if recoded := [*options.recode, *(f"{each} as missing" for each in options.na)]:
        text += f" (reading {'; '.join(recoded)})"
    return text


@singledispatch
def _what_was_done(result: Result, name: str) -> list[str]:
    """Each kind of result registers its own sentences."""
    raise NotImplementedError


@_what_was_done.register
def _described(description: Description, name: str) -> list[str]:
    by = f", by {description.options.by} with standardised differences" if description.options.by else ""
    return [
        f"'{name}' describes {_rows(description)}{by}; "
        f"{'every figure has noise' if description.privacy else 'small cells are suppressed'}."
    ]


@_what_was_done.register
def _drawn(curves: Curves, name: str) -> list[str]:
    what = "Aalen-Johansen estimates of cumulative incidence" if curves.are_competing else "Kaplan-Meier estimates"
    test = ", with a log-rank test stratified by site" if curves.log_rank else ""
    return [
        f"'{name}' gives {what} of {curves.options.curves} for {_rows(curves)}{test}. They were worked out in steps of "
        "time, each with no or at least three events and censorings."
    ]


@_what_was_done.register
def _fitted(model: ModelFile, name: str) -> list[str]:
    options = model.options
    kind = "" if model.rounds <= 1 else f" in {model.rounds:,} rounds"
    formula = options.formula or f"{model.target} ~ {' + '.join(model.columns) or 1}"
    parts = [f"'{name}' fits {formula}{kind} to {_rows(model)}, with {', '.join(ingredients(model))}"]
    if model.rounds > 1:
        parts.append(f"by {model.method}")
    if model.random_effects:
        method = "the Laplace approximation" if model.glm else "REML"
        parts.append(f"with random effects for each {model.random_effects.group or 'site'} by {method}")
    if model.site_intercepts:
        parts.append("with an intercept for each site")
    if inference := model.inference:
        clusters = f" by {options.cluster}" if inference.clusters else ""
        if model.imputation:
            clusters += " within each imputation"
        if inference.freedom and inference.freedom.changes:
            clusters += " with Satterthwaite's degrees of freedom"
        parts.append(f"and its standard errors are {ERROR_NAMES.get(inference.kind, inference.kind)}{clusters}")
    sentences = [", ".join(parts) + "."]
    if imputation := model.imputation:
        sentences.append(
            f"Its missing values were imputed {imputation.count} times by chained equations "
            f"({counted(imputation.cycles, 'cycle')}, compatible with the analysis as in Bartlett et al. 2015), "
            "and the fits were pooled "
            "by Rubin's rules."
        )
    elif any(site.filled for site in model.sites.values()):
        sentences.append("Its missing values were filled with the pooled mean.")
    if not options.complete and (
        model.flow.get("dropped") or any(site.dropped or site.suppressed for site in model.sites.values())
    ):
        sentences.append(
            "Rows that were still incomplete were left out." if len(sentences) > 1 else "Incomplete rows were left out."
        )
    if options.by_site:
        sentences.append("The sites' own fits were pooled by random-effects meta-analysis (REML).")
    return sentences
