"""The approval sheet: one page that a data-protection officer can sign and file."""

from html import escape
from typing import NamedTuple

from silofit.deploy.studies import StudyRecord
from silofit_client.gate.policy import Policy
from silofit_common.formula.formula import formula_text
from silofit_common.names import joined_by_and, listing
from silofit_common.spec.job import Job
from silofit_common.spec.linking import formula_of
from silofit_common.spec.meaning import meaning_of
from silofit_common.spec.models import likelihood_of
from silofit_common.spec.options import Options

_NEEDS_THE_TABLE = "Not known yet. Give --data with the site's table to see this."
_NO_PROOF = (
    "The guards test for some ways of singling a person out, and others are known to work. Only noise, by --epsilon, "
    "is a proof. The page on disclosure lists both kinds."
)
_SAID_IN_THE_SENTENCE = {
    "target",
    "features",
    "formula",
    "describe",
    "curves",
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
    others = [f"{name} = {value}" for name, value in options.in_words().items() if name not in _SAID_IN_THE_SENTENCE]
    return f"{what}." + (f" Settings: {'; '.join(others)}." if others else "")


def sections_of(record: StudyRecord, policy: Policy, site: str, earlier: StudyRecord | None) -> list[Section]:
    """Return the sheet's sections. `earlier` is the approved study that this one amends, if any."""
    facts = record.facts
    analyses = [f"{f'{name}: ' if name else ''}{sentence_for(job)}" for name, job in record.study.analyses.items()]
    about = [
        f"Site: {site}",
        f"Asked by: {record.analyst or 'not stated'}",
        *[f"Version {record.version}, for the sites {listing(record.sites, 200)}"] * record.is_submitted,
        f"Purpose: {record.purpose or 'not stated'}",
        f"Valid until {record.until or 'you withdraw it'}, or until the table changes",
        f"Fingerprint of the study: {record.id}",
        *filter(None, [record.reason]),
    ]
    people = (
        f"Rows with the same '{policy.person}' are taken to be one person."
        if policy.person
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
    sections.append(Section("The analyses", analyses))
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
    if not policy.guards:
        sections.append(Section("Warning", ["The policy switches the guards off, so nothing protects anybody."]))
    return [*sections, Section("People and rows", [people])]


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
    blocks = ["\n".join([each.heading, *(f"  {line}" for line in each.lines)]) for each in sections]
    return "\n\n".join([title, *blocks])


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
