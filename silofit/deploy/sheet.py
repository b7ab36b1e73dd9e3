"""The approval sheet: one page that a data-protection officer can sign and file."""

from html import escape
from typing import NamedTuple

from silofit.deploy.studies import StudyRecord
from silofit_client.gate.policy import Policy
from silofit_common.console import one_line
from silofit_common.formula.formula import formula_text
from silofit_common.limits import SMALLEST_GROUP
from silofit_common.names import counted, joined_by_and, listing, spell
from silofit_common.spec.job import Job
from silofit_common.spec.linking import formula_of
from silofit_common.spec.meaning import meaning_of
from silofit_common.spec.models import likelihood_of
from silofit_common.spec.options import Options

_NEEDS_THE_TABLE = "Not known yet. Give --data with the site's table to see this."
_NO_PROOF = (
    "The guards test for known ways of singling a person out: small groups, one person who stands out, and subtracting "
    "one answer from another. That is no proof. Only noise, by --epsilon, is one. They do not hide whether somebody is "
    "in a table with hundreds of columns, nor exact numbers of rows. The page on disclosure lists the tests and "
    "the limits."
)
_BLUR = (
    "If an analysis could show somebody beside another answer, each person counts in it with a secret weight near 1. "
    "That stops exact subtraction. It still gives a rough idea of a person who came, left or changed, above all in a "
    "small group, and each fresh draw of the weights tells a little more."
)
_WITHOUT_BLUR = (
    "This site will not ask for blur. By subtracting one answer from another, the analyst can then get the exact "
    "values of anybody who is in only one of them, or whose row has changed. Another site may still ask for blur."
)
_SAID_IN_THE_SENTENCE = {
    "target",
    "features",
    "formula",
    "describe",
    "curves",
    "rates",
    "by",
    "where",
    "family",
    "complete",
    "validate",
    "propensity",
    "propensity_model",
}


class Section(NamedTuple):
    heading: str
    lines: list[str]


def sentence_for(job: Job) -> str:
    options = job.options
    if options.describe:
        groups = f", for each {options.by}" if options.by else ""
        what = f"Counts, means and quartiles of {joined_by_and(options.describe)}{groups}"
    elif options.curves:
        what = f"Survival curves of {options.curves}, as counts in steps of time"
    elif options.rates:
        times = [spell(time) for time in options.bands if time]
        cuts = f", with the follow-up cut at {joined_by_and(times)}" if times else ""
        what = f"Incidence rates of {options.rates}, as counts of events and total time at risk{cuts}"
    else:
        formula = options.formula or formula_text(options.target, options.features)
        outcome, _, terms = (part.strip() for part in formula.partition("~"))
        loss = likelihood_of(options).row_loss()
        kind = loss.title.removeprefix("a ") if loss.is_a_likelihood else "regression"
        what = f"{kind[0].upper()}{kind[1:]} of {outcome} on {'all other columns' if terms == '.' else terms}"
        if options.validate:
            what = f"How well the model '{options.validate}' predicts {outcome} from {terms}"
    if options.propensity_model:
        source = formula_of(Options.model_validate_json(options.propensity_model))
        what += f", weighted by the chance of treatment under '{options.propensity}' ({source})"
    if options.where:
        what += f", among those with {options.where}"
    if options.complete:
        needed = dict.fromkeys(column for formula in job.analysis.complete for column in formula.columns)
        what += f", in the rows that have {joined_by_and(needed)}"
    said = _SAID_IN_THE_SENTENCE | ({"bands", "per"} if options.rates else set())  # `per` only scales what is printed
    others = [f"{name} = {value}" for name, value in options.in_words().items() if name not in said]
    return f"{what}." + (f" Settings: {'; '.join(others)}." if others else "")


def sections_of(record: StudyRecord, policy: Policy, site: str, earlier: StudyRecord | None) -> list[Section]:
    """Return the sheet's sections. `earlier` is the approved study that this one amends, if any."""
    facts = record.facts
    analyses = [f"{f'{name}: ' if name else ''}{sentence_for(job)}" for name, job in record.study.analyses.items()]
    about = [
        f"Site: {site}",
        f"Asked by: {record.analyst or 'not stated'}",
        *[f"Version {record.version}"] * record.is_submitted,
        f"Purpose: {record.purpose or 'not stated'}",
        f"Valid until {record.until or 'you withdraw it'}, or until the table changes",
        f"Fingerprint of the study: {record.id}",
        *filter(None, [record.reason]),
    ]
    people = (
        f"Rows with the same '{policy.person}' are taken to be one person."
        if policy.person
        else "The policy says that every row is a different person."
        if policy.one_row_each
        else "Every row is taken to be a different person. If somebody can have several rows, do not approve until the "
        'policy names their column, as in person = "patient".'
    )
    sections = [Section("Who, why and until when", about)]
    if earlier:
        sections.append(
            Section(
                f"What differs from study {earlier.id}, approved {earlier.decided[:10]}", _differences(earlier, record)
            )
        )
    for name, model in record.models.items():
        coefficients = listing((f"{term} {value:.4g}" for term, value in model.coefficients.items()), 200)
        analyses.append(
            f"The model '{name}' has these coefficients, and the approval holds for no others: {coefficients}."
        )
    sections += [Section("The analyses", analyses), Section("Sites and masks", _masks(record))]
    if facts is None:
        named = dict.fromkeys(name for job in record.study.analyses.values() for name in job.analysis.named_columns)
        sections += [
            Section("Columns used", [listing(named, 200)]),
            Section("Level names, and the guards' verdict", [_NEEDS_THE_TABLE]),
        ]
    else:
        flagged = [f"Take care with '{name}': {doubt}." for name, doubt in facts.columns.items() if doubt]
        levels = [f"{column}: {listing(names, 50) or 'none from this site'}" for column, names in facts.levels.items()]
        sections += [
            Section("Columns used", [listing(facts.columns, 200), *flagged]),
            Section("Level names that will leave", levels or ["None."]),
            Section("What the analyst sees for this site alone", facts.seen_alone or ["Nothing."]),
            *_shown_to_other_sites(record),
            Section("The guards' verdict, on this site's rows", [*facts.verdict, _NO_PROOF]),
        ]
    if policy.guards:
        sections.append(_blur(record))
    else:
        sections.append(Section("Warning", ["The policy switches the guards off, so nothing protects anybody."]))
    return [*sections, Section("People and rows", [people])]


def _masks(record: StudyRecord) -> list[str]:
    """Say among which sites the study runs, and which analyses' sums are masked. The site refuses any other run."""
    count = len(record.sites)
    alike: dict[str, list[str]] = {}
    for name, job in record.study.analyses.items():
        fewest = job.analysis.fewest_sites_for_masks
        if job.analysis.noise:
            words = "have noise, with or without masks"
        elif fewest is None or 0 < count < fewest:
            words = "are not masked, so the server sees this site's own"
        elif count or fewest == SMALLEST_GROUP:
            words = "are masked"
        else:
            words = f"are masked only if the run has at least {fewest} sites"
        alike.setdefault(words, []).append(name or "the job")
    roster = f"the sites {listing(record.sites, 200)}" if count else "the sites of its first run"
    lines = (f"The sums of {listing(names, 200)} {words}." for words, names in alike.items())
    return [f"The approval holds for {roster}, and for no others.", *lines]


def _blur(record: StudyRecord) -> Section:
    facts = record.facts
    if not record.exact:
        draws = (
            [f"This site has answered with {counted(facts.draws, 'draw')} so far. Each blurred analysis can add one."]
            if facts
            else []
        )
        return Section("Blur", [_BLUR, *draws])
    causes = [f"Here, {why}." for why in facts.blurred] if facts else []
    return Section("Exact answers in place of blur", [f"Reason: {record.exact}", _WITHOUT_BLUR, *causes])


def _shown_to_other_sites(record: StudyRecord) -> list[Section]:
    def is_by_site(job: Job) -> bool:
        options = job.options
        return bool(options.by == "site" or options.by_site or options.validate or options.leave_site_out)

    names = [name or "the job" for name, job in record.study.analyses.items() if is_by_site(job)]
    line = f"This site's figures in {listing(names, 200)}, which the study asks for by site."
    return [Section("What the other sites may see too, in the report", [line])] if names else []


def _differences(earlier: StudyRecord, record: StudyRecord) -> list[str]:
    before = earlier.study.analyses
    now = record.study.analyses
    lines = [f"Dropped: {name or 'the job'}" for name in before if name not in now]
    if earlier.sites and earlier.sites != record.sites:
        lines.append(f"The sites were {listing(earlier.sites, 200)}, and are {listing(record.sites, 200)}.")
    if earlier.purpose != record.purpose:
        lines.append(f"The purpose was: {earlier.purpose or 'not stated'}")
    for name, job in now.items():
        if name not in before:
            lines.append(f"Added: {name or 'the job'}. {sentence_for(job)}")
        elif meaning_of(job.analysis) != meaning_of(before[name].analysis):
            lines.append(f"Changed: {name or 'the job'}. It was: {sentence_for(before[name])}")
    return lines or ["No analysis differs."]


def as_text(title: str, sections: list[Section]) -> str:
    blocks = ["\n".join([each.heading, *(f"  {one_line(line)}" for line in each.lines)]) for each in sections]
    return "\n\n".join([one_line(title), *blocks])


def as_html(title: str, sections: list[Section], decision: str) -> str:
    body = "".join(
        f"<h2>{escape(each.heading)}</h2><ul>{''.join(f'<li>{escape(line)}</li>' for line in each.lines)}</ul>"
        for each in sections
    )
    return (
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{escape(title)}</title>'
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
        "<style>body { font: 10.5pt/1.35 sans-serif; max-width: 46rem; margin: 1rem auto; padding: 0 1rem }"
        "h1 { font-size: 15pt } h2 { font-size: 11pt; margin: .8em 0 .2em } ul { margin: 0 } .sign { margin-top: "
        "2.5em }</style>"
        f"<h1>{escape(title)}</h1>{body}<h2>Decision</h2><p>{escape(decision)}</p>"
        '<p class="sign">Name ______________________ Date ______________ Signature ______________________</p></html>'
    )
