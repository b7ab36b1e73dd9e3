"""Options that several commands share. The job's come from its declaration in silofit_common/spec/options.py."""

from collections.abc import Callable, Collection
from dataclasses import fields
from functools import reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar, get_args, get_origin

import click
from pydantic.fields import FieldInfo

from silofit_common.errors import InputError
from silofit_common.spec.options import WRITTEN, flag
from silofit_common.wire.transport import KEEPALIVE

if TYPE_CHECKING:
    from silofit_client.tables.options import ReadOptions
    from silofit_common.crypto.kit import Kit, Role
    from silofit_common.spec.study import Study

Command = TypeVar("Command", bound=Callable[..., Any])
PATH = click.Path(path_type=Path)
REPEATED = ("reference", "na", "recode", "party_id", "complete", "bounds", "levels")


def together(*options: Callable[[Any], Any]) -> Callable[[Command], Command]:
    """Return one decorator that adds all these options, in this order."""
    return lambda command: reduce(lambda decorated, option: option(decorated), reversed(options), command)


def metavar(field: FieldInfo) -> str:
    if get_origin(field.annotation) is Literal:
        return "|".join(get_args(field.annotation))
    extra: Any = field.json_schema_extra
    return str(extra["metavar"] or "")


def default_text(field: FieldInfo) -> str:
    if field.is_required() or field.default is None or field.default is False or field.default == ():
        return ""
    return f"{field.default:g}" if isinstance(field.default, float) else str(field.default)


def job_options(command: Command, only: Collection[str] | None = None) -> Command:
    for name, declared in reversed(WRITTEN.items()):
        if only is None or name in only:
            command = _job_option(name, declared)(command)
    text = "A job or study file. An option given here replaces the one at the top of the file."
    return command if only else click.option("--config", type=PATH, metavar="TOML", help=text)(command)


def _job_option(name: str, declared: FieldInfo) -> Callable[[Command], Command]:
    text = str(declared.description)
    if name in REPEATED:
        text += " Repeatable."
    if default := default_text(declared):
        text += f"  [default: {default}]"
    if declared.annotation is bool:
        return click.option(flag(name), name, help=text, is_flag=True, default=None)
    return click.option(flag(name), name, help=text, multiple=name in REPEATED, metavar=metavar(declared))


def given_job_options(options: dict[str, Any]) -> dict[str, Any]:
    return {name: options[name] for name in WRITTEN if options.get(name) not in (None, ())}


def study_from(options: dict[str, Any]) -> "Study":
    from silofit.study_files import read_study

    return read_study(options["config"], **given_job_options(options))


def read_options(command: Command, sheet_flag: str = "--sheet") -> Command:
    def repeated(*names: str, metavar: str, text: str) -> Callable[[Command], Command]:
        return click.option(*names, metavar=metavar, multiple=True, help=f"{text} Repeatable.")

    options: list[Callable[[Command], Command]] = [
        click.option("--separator", metavar="CHARACTER", help="The field separator, or 'tab'."),
        click.option(
            "--decimal", metavar=".|,", help="The decimal mark, for numbers such as 1,234 that could have either."
        ),
        click.option("--encoding", metavar="NAME", help="The text encoding, such as windows-1258."),
        click.option(
            sheet_flag, "sheet", metavar="NAME", help="The sheet of a workbook, or the dataset of an .xpt file."
        ),
        click.option("--header-row", type=int, metavar="N", help="The row that names the columns."),
        click.option("--skip-rows", type=int, metavar="N", help="Rows to skip between the header and the data."),
        click.option(
            "--skip-footer", type=int, metavar="N", help="Rows to leave out at the end. With 0, all are data."
        ),
        click.option("--date-order", metavar="dmy|mdy|ymd", help="How to read dates such as 01/02/2020."),
        click.option("--first-year", type=int, metavar="YEAR", help="The earliest year that two digits may stand for."),
        click.option("--row-names", is_flag=True, help="Each row starts with a row name, which has no heading."),
        repeated(
            "--missing-marker", "missing_markers", metavar="TEXT", text="A value that means missing in any column."
        ),
        repeated("--not-missing", metavar="TEXT", text="A level that looks like a missing marker, such as NA."),
        repeated("--rename", metavar="OLD=NEW", text="Read a column under another name."),
        repeated("--multiply", metavar="COLUMN=FACTOR", text="Change a column's unit, as with age=1/12."),
        click.option("--dictionary", type=PATH, metavar="TOML", help="Check the file against this data dictionary."),
    ]
    return together(*options)(command)


# For commands that take no job, which has this option too.
recode_option = click.option(
    "--recode", "own_recode", metavar="COLUMN:OLD=NEW", multiple=True, help="Read a level as another. Repeatable."
)


def reading_from(options: dict[str, Any]) -> "ReadOptions":
    from silofit_client.tables.options import ReadOptions

    given = options | {"recode": options.get("own_recode", ())}
    return ReadOptions(**{field.name: given[field.name] for field in fields(ReadOptions)})


def out_option(
    required: bool = True, text: str = "The folder for the model, the history and the report."
) -> Callable[[Command], Command]:
    return click.option("--out", type=PATH, metavar="DIR", required=required, help=text)


overwrite_option = click.option("--overwrite", is_flag=True, help="Replace what an earlier run left in --out.")
screen_option = click.option(
    "--screen", is_flag=True, help="Only say which analyses would be exact, blurred or refused. No result is opened."
)
resume_option = click.option(
    "--resume", is_flag=True, help="Continue the run in --out. Starts afresh if there is none."
)
site_column_option = click.option(
    "--site-column", metavar="COLUMN", help="Split one file into a site for each value of this column."
)


local_run_options = together(
    site_column_option,
    click.option(
        "--runtime", type=click.Choice(["grpc", "inline", "superlink"]), help="Default: grpc, or inline above 16 sites."
    ),
    click.option(
        "--policy", type=PATH, metavar="TOML", help="Apply this policy at every site. Its ledger remembers the run."
    ),
)

# For the commands that connect to another machine, or that stand for a site.
kit_option = click.option("--kit", type=PATH, metavar="DIR", help="The kit from `silofit provision`.")


server_option = click.option("--server", "address", metavar="HOST:PORT", help="The server to dial. Default: the kit's.")


proxy_option = click.option(
    "--proxy", envvar="SILOFIT_PROXY", metavar="URL", help="Dial through this HTTP proxy. Or set SILOFIT_PROXY."
)


insecure_option = click.option(
    "--insecure", is_flag=True, help="Plain text, with no proof of who is who. For trials only."
)


site_policy_option = click.option(
    "--policy", type=PATH, metavar="TOML", help="The site's rules. Default: the kit's policy.toml."
)


wait_option = click.option(
    "--wait",
    type=click.FloatRange(0),
    default=3600,
    show_default=True,
    metavar="SECONDS",
    help="How long to wait for the other side. 0 is forever.",
)


keepalive_option = click.option(
    "--keepalive",
    type=click.FloatRange(0.1, 3600),
    default=KEEPALIVE,
    show_default=True,
    metavar="SECONDS",
    help="Ping a silent peer this often.",
)


table_options = together(
    click.argument("file", type=PATH, required=False),
    click.option("--database", metavar="URI", help="In place of FILE: sqlite:///PATH or postgresql://USER@HOST/NAME."),
    click.option("--query", metavar="SQL", help="What to read from it. End it with ORDER BY."),
    click.option(
        "--memory",
        metavar="SIZE",
        help="Such as 400MB. A larger table is read in parts. Default: half of what is free.",
    ),
)


def kit_from(folder: Path | None, insecure: bool, *roles: "Role") -> "Kit | None":
    from silofit_common.crypto.kit import Kit

    if (folder is None) != insecure:
        raise InputError("Give either --kit DIR, from `silofit provision`, or --insecure for plain text.")
    return Kit.load(folder, *roles) if folder else None


def home_of(kit: Path | None, policy: Path | None) -> Path:
    """Return the folder of a site's policy, which also holds its approvals and its audit log."""
    home = policy.parent if policy else kit
    if home is None:
        raise InputError("Give the site's --kit, or its --policy.")
    if not home.is_dir():
        raise InputError(f"There is no folder {home}.")
    return home
