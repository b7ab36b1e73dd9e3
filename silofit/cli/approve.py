"""`silofit approve`"""

import sys
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any

import click

from silofit.cli import options as shared
from silofit.cli.options import home_of, kit_option, site_policy_option
from silofit_common.console import one_line, printable, stay_quiet
from silofit_common.errors import InputError


@click.command(short_help="Read a study, and approve or deny it for a site.")
@click.argument("study", required=False)
@kit_option
@site_policy_option
@click.option(
    "--data", type=shared.PATH, metavar="FILE", help="The site's table, to show what a study file means for it."
)
@click.option("--yes", is_flag=True, help="Approve without asking.")
@click.option("--until", type=click.DateTime(["%Y-%m-%d"]), metavar="YYYY-MM-DD", help="The last day of the approval.")
@click.option(
    "--exact", metavar="REASON", help="Answer this study exactly, where the site would blur it. That can show people."
)
@click.option("--deny", metavar="REASON", help="Deny the study, or withdraw its approval. The analyst sees the reason.")
@click.option(
    "--sheet", "page", type=shared.PATH, metavar="FILE.html", help="Also write the sheet as a page to sign and file."
)
@partial(shared.read_options, sheet_flag="--worksheet")
def approve(study: str | None, kit: Path | None, policy: Path | None, **options: Any) -> None:
    """With no STUDY, list the studies that wait. With a study's id or file, show its sheet and record your decision."""
    from silofit.deploy import sheet
    from silofit.deploy.facts import facts_of
    from silofit.deploy.studies import Studies, StudyRecord
    from silofit.study_files import read_study
    from silofit_client.gate.policy import Policy
    from silofit_client.site import Site
    from silofit_client.tables.reading import Source
    from silofit_common.crypto.kit import Kit
    from silofit_common.files import write_atomically

    studies = Studies(home_of(kit, policy))
    if study is None:
        lines = [
            f"{each.id}  {one_line(each.title)}  {one_line(each.analyst)}".rstrip()
            for each in studies.all()
            if each.state == "waiting"
        ]
        click.echo(
            printable(
                "\n".join(["These studies wait for approval:", *lines]) if lines else "No study waits for approval."
            )
        )
        return
    until = options["until"] and options["until"].date()
    if options["yes"] and options["deny"] is not None:
        raise InputError("Give --yes or --deny, not both.")
    if options["exact"] is not None and (options["deny"] is not None or not options["exact"].strip()):
        raise InputError(
            '--exact approves a study and needs a reason, as in --exact "final analysis of corrected data".'
        )
    if until and until < date.today():
        raise InputError(f"--until {until} is in the past.")

    record = studies.get(study)
    if record is None and not Path(study).is_file():
        raise InputError(
            f"'{study}' is neither a file nor the id of a study here. Leave it out to list those that wait."
        )
    if record is None:
        in_file = StudyRecord.of(read_study(Path(study)))
        submitted = [each for each in studies.all() if each.fingerprint == in_file.id and each.state == "waiting"]
        record = submitted[-1] if submitted else studies.get(in_file.id) or in_file
    rules = Policy.of_site(policy, kit)
    name = Kit.load(kit, "site").name if kit else "this site"
    if options["data"]:
        site = Site(name=name, source=Source(options["data"], shared.reading_from(options)), say=stay_quiet)
        record.facts = facts_of(record.study, site, rules, record.sites)
    record.until = until or (None if options["yes"] or not record.is_in_force else record.until)
    exact = options["exact"] or ""
    shown = record.model_copy(
        update={"exact": exact or ("" if options["yes"] or not record.is_in_force else record.exact)}
    )
    if options["yes"] and record.state != "waiting" and not options["data"]:
        record.facts = None  # a renewed approval is for the table as the client next finds it
    amended = [
        each
        for each in studies.all()
        if each.state == "approved"
        and each.id != record.id
        and each.title == record.title
        and each.analyses.keys() & record.analyses.keys()
    ]
    sections = sheet.sections_of(shown, rules, name, amended[-1] if amended else None)
    title = f"Approval sheet: {record.title}"
    click.echo(printable(sheet.as_text(title, sections) + "\n"))

    if options["deny"] is not None:
        studies.decide(record := record.decided_now("denied", options["deny"]))
        decision = f"Denied on {record.decided[:10]}: {options['deny']}"
    elif options["yes"] or (sys.stdin.isatty() and click.confirm("Approve this study?")):
        studies.decide(record := record.decided_now("approved", exact=exact))
        decision = f"Approved on {record.decided[:10]}."
    elif record.is_in_force and exact in ("", record.exact):
        decision = f"Approved on {record.decided[:10]}."
    else:
        decision = "Not approved yet. To approve it, add --yes."
    click.echo(printable(decision))
    if options["page"]:
        write_atomically(options["page"], sheet.as_html(title, sections, decision).encode())
