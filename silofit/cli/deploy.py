"""Commands for a federation on separate machines."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from silofit.cli import options as shared
from silofit.cli.showing import show_result, show_study
from silofit.launch import process
from silofit_common.console import printable, say
from silofit_common.errors import InputError
from silofit_common.job import Job
from silofit_common.names import counted, listing, site_name
from silofit_common.protocol.transport import KEEPALIVE, split_address

if TYPE_CHECKING:
    from silofit_common.crypto.kit import Kit

PAUSE_AFTER_FAILURE = 5.0  # a run that has turned this site away may still be going on

kit_option = click.option("--kit", type=shared.PATH, metavar="DIR", help="The kit from `silofit provision`.")
insecure_option = click.option(
    "--insecure", is_flag=True, help="Plain text, with no proof of who is who. For trials only."
)
policy_option = click.option(
    "--policy", type=shared.PATH, metavar="TOML", help="The site's rules. Default: the standard policy."
)
wait_option = click.option(
    "--wait",
    type=click.FloatRange(0),
    default=3600,
    show_default=True,
    metavar="SECONDS",
    help="For joining and reconnecting. 0 is forever.",
)
keepalive_option = click.option(
    "--keepalive",
    type=click.FloatRange(0.1, 3600),
    default=KEEPALIVE,
    show_default=True,
    metavar="SECONDS",
    help="Ping a silent peer this often.",
)


def table_options(command: shared.Command) -> shared.Command:
    options: list[Callable[[shared.Command], shared.Command]] = [
        click.argument("file", type=shared.PATH, required=False),
        click.option(
            "--database", metavar="URI", help="In place of FILE: sqlite:///PATH or postgresql://USER@HOST/NAME."
        ),
        click.option("--query", metavar="SQL", help="What to read from it. End it with ORDER BY."),
        click.option(
            "--memory",
            metavar="SIZE",
            help="Such as 400MB. A larger table is read in parts. Default: half of what is free.",
        ),
    ]
    for option in reversed(options):
        command = option(command)
    return command


def _kit(folder: Path | None, insecure: bool, site: bool) -> "Kit | None":
    from silofit_common.crypto.kit import Kit

    if (folder is None) != insecure:
        raise InputError("Give either --kit DIR, from `silofit provision`, or --insecure for plain text.")
    return Kit.load(folder, site=site) if folder else None


def _names_option(name: str, text: str) -> Callable[[shared.Command], shared.Command]:
    """Both `--add NAME` and `--add --site NAME` work."""
    return click.option(name, multiple=True, is_flag=False, flag_value="", metavar="[NAME]", help=text)


@click.command(short_help="Make, add, renew and revoke TLS kits.")
@shared.out_option(text="The federation's folder. With --request, the folder of the site's kit.")
@click.option(
    "--host", "hosts", multiple=True, metavar="HOST", help="A name or IP address that sites will dial. Repeatable."
)
@click.option("--site", "sites", multiple=True, metavar="NAME", help="A site. Repeatable.")
@click.option(
    "--days", type=click.IntRange(1, 3650), default=365, show_default=True, help="How long a certificate lasts."
)
@_names_option("--add", "Add a site.")
@_names_option("--renew", "Renew a site's certificate. With no name, renew all, and the server's.")
@_names_option("--revoke", "Shut a site out.")
@_names_option("--request", "At a site: make a key and a signing request.")
@click.option("--sign", multiple=True, type=shared.PATH, metavar="CSR", help="Sign a site's request.")
def provision(
    out: Path,
    hosts: tuple[str, ...],
    sites: tuple[str, ...],
    days: int,
    sign: tuple[Path, ...],
    **actions: tuple[str, ...],
) -> None:
    """Write kits in DIR/server and DIR/sites/NAME, and their CA in DIR/ca. A rerun replaces nothing."""
    from silofit.deploy.authority import host_name
    from silofit.deploy.provisioning import Provisioner, kit_name, request_signature

    chosen = [action for action, values in actions.items() if values] + ["sign"] * bool(sign)
    if len(chosen) > 1:
        raise InputError(f"Give one of --{chosen[0]} and --{chosen[1]} at a time.")
    action = chosen[0] if chosen else "ensure"
    names = [kit_name(name) for name in dict.fromkeys((*filter(None, actions.get(action, ())), *sites))]
    if action == "ensure" and not hosts and not (out / "server").exists():
        raise InputError("Give --host, the name or address that the sites will dial, and a --site for each site.")
    if (action in ("add", "revoke") and not names) or (action == "request" and len(names) != 1):
        raise InputError(f"--{action} needs a site's name.")
    if action == "request":
        return say(request_signature(out, names[0]))
    for host in hosts:
        host_name(host)
    provisioner = Provisioner(out, days, create=action == "ensure")
    renew_server = action == "renew" and not names
    if hosts or renew_server:
        say(provisioner.server(hosts, renew=renew_server))
    for each in sign or (list(provisioner.sites()) if renew_server and not hosts else names):
        say(getattr(provisioner, action)(each))
    return None


@click.command(short_help="Show how a site's file is read, and test the connection.")
@table_options
@policy_option
@click.option("--server", "address", metavar="HOST:PORT", help="Also test the connection to this server.")
@kit_option
@insecure_option
@click.option("--name", help="The site's name, with --insecure. Default: the file's stem.")
@click.option("--study", type=shared.PATH, metavar="TOML", help="Show all that this study would release.")
@click.option("--sites", type=click.IntRange(1), metavar="K", help="The sites in the run, which decides on masking.")
@shared.job_options
@shared.read_options
def check(file: Path | None, address: str | None, **options: Any) -> None:
    """Show how FILE is read. With a job, show what the policy refuses and what would leave the site. Sends no data."""
    from silofit.deploy.checking import describe_table, rehearse, rehearse_study
    from silofit_client.release.policy import Policy
    from silofit_client.settings import memory_of, source_of
    from silofit_client.site import Site
    from silofit_client.tables.cures import cleaned
    from silofit_common.console import stay_quiet
    from silofit_common.design.plan import Cleaning
    from silofit_common.job import make_job

    if options["study"] and options["config"]:
        raise InputError("Give --study or --config, not both.")
    options["config"] = options["config"] or options["study"]
    has_job = options["config"] or shared.given_job_options(options).keys() - {"na", "recode", "keep_case"}
    work = shared.work_from(options) if has_job else None
    job = work if work is None or isinstance(work, Job) else next(iter(work.analyses.values()))
    source = source_of(file, options["database"], options["query"], shared.reading_from(options))
    policy, memory = Policy.load(options["policy"]), memory_of(options["memory"])
    table = (site := Site(name="", source=source, memory_limit=memory, say=stay_quiet)).head()
    cleaning = Cleaning.of(job or make_job(None, **shared.given_job_options(options) | {"target": "any"}))
    parts = (cleaned(part, cleaning) for part in site.parts()) if site.is_large else None
    click.echo(printable(describe_table(cleaned(table, cleaning), policy, parts)))
    if source.options.dictionary:
        for part in site.parts() if site.is_large else [table]:
            source.clean(part, cleaning)
        click.echo("\nThe file fits the dictionary.")
    kit = _kit(options["kit"], options["insecure"], site=True) if address or options["kit"] else None
    name = kit.name if kit else site_name(options["name"] or source.stem or "site")
    if address:
        from silofit_client.runtime.connection import Dial, probe

        probe(Dial(address, name, kit))
        click.echo(printable(f"\nThe server at {address} is reachable, and would admit this site as '{name}'."))
    if isinstance(work, Job):
        click.echo(printable("\n" + rehearse(source, work, policy, name, options["sites"], memory)))
    elif work:
        text, failed = rehearse_study(source, work, policy, name, options["sites"], memory)
        click.echo(printable("\n" + text))
        if failed:
            raise InputError(f"This site would not serve {listing(map(repr, failed))}. The reasons are above.")


@click.command(short_help="Write a data dictionary from a sample table.")
@click.argument("file", type=shared.PATH)
@click.option("--out", type=shared.PATH, metavar="TOML", help="Default: standard output.")
@click.option("--overwrite", is_flag=True, help="Replace the file in --out.")
@click.option("--categorical", default="", metavar="A,B", help="Treat these as categories too.")
@click.option("--keep-case", default="", metavar="A,B", help="Categories in which letter case counts.")
@click.option("--na", multiple=True, metavar="COLUMN=VALUE", help="A code that means missing. Repeatable.")
@shared.recode_option
@shared.read_options
def dictionary(file: Path, out: Path | None, **options: Any) -> None:
    """Write FILE's columns, types, ranges and levels, for every site to hold its own file to with --dictionary."""
    from silofit_client.tables.dictionary import Dictionary
    from silofit_client.tables.reading import Source
    from silofit_common.design.plan import Cleaning
    from silofit_common.files import write_atomically

    if out and out.exists() and not options["overwrite"]:
        raise InputError(f"{out} exists. Choose another --out, or replace it with --overwrite.")
    source = Source(file, shared.reading_from(options))
    table = source.clean(source.read(), Cleaning(keep_case=tuple(options["keep_case"].split(","))), options["na"])
    for column in table.columns.values():
        if column.problem:
            raise InputError(f"{file}, column '{column.name}': {column.problem}")
        merges = column.kind == "text" and column.distinct() <= 1000 and column.categories.merged
        for remark in (
            *column.remarks,
            *["spellings in another letter case merge, unless under --keep-case"] * bool(merges),
        ):
            say(f"Column '{column.name}': {remark}.")
    categories = filter(None, map(str.strip, options["categorical"].split(",")))
    text = Dictionary.of(
        table.changed({name: replace(table[name], typed_category=True) for name in categories})
    ).to_toml()
    if out is None:
        return click.echo(text, nl=False)
    write_atomically(out, text.encode())
    return say(f"Wrote {out}. Fill in the units, and read it through before you pass it on.")


@click.command(short_help="Coordinate a run. The sites dial in.")
@click.option("--listen", required=True, metavar="HOST:PORT", help="Such as 0.0.0.0:7443.")
@click.option("--sites", "count", type=click.IntRange(1), metavar="K", help="Start once this many sites have joined.")
@click.option(
    "--site", "names", multiple=True, metavar="NAME", help="Or admit only these sites, and wait for each. Repeatable."
)
@kit_option
@insecure_option
@shared.out_option(required=False)
@shared.resume_option
@shared.overwrite_option
@wait_option
@keepalive_option
@click.option(
    "--score", type=shared.PATH, metavar="MODEL", help="Score jointly with this vertical model, instead of fitting."
)
@shared.job_options
def server(
    listen: str, count: int | None, names: tuple[str, ...], out: Path | None, wait: float, **options: Any
) -> None:
    """Wait for the sites, run the job, and write the model."""
    from silofit_common.limits import MAX_SITES
    from silofit_common.results.model import ModelFile
    from silofit_server.grids.grpc_grid import GrpcGrid
    from silofit_server.run import run, scoring_setup
    from silofit_server.session.progress import on_standard_error
    from silofit_server.session.session import Setup
    from silofit_server.session.store import Store

    split_address(listen)
    names, progress = tuple(dict.fromkeys(map(site_name, names))), on_standard_error()
    if max(count or 0, len(names)) > MAX_SITES:
        raise InputError(f"A run takes at most {MAX_SITES:,} sites.")
    kit = _kit(options["kit"], options["insecure"], site=False)

    @contextmanager
    def listening(roster: Sequence[str]) -> Iterator[GrpcGrid]:
        with GrpcGrid(listen, kit, roster or None, options["keepalive"], progress.say) as grid:
            say(
                f"Listening on {listen.rpartition(':')[0]}:{grid.port} {'with mutual TLS' if kit else 'in plain text'}."
            )
            yield grid

    if options["score"]:
        setup = scoring_setup(ModelFile.load(options["score"]), count, names, wait, progress)
    else:
        from silofit.launch.local import starting_model

        job = shared.work_from(options)
        if not (count or names) or (count and names and count != len(names)):
            raise InputError("Give either --sites K, or a --site NAME for each site.")
        if out is None:
            raise InputError("Give --out DIR, the folder for the model.")
        if not isinstance(job, Job):
            from silofit_server.sitting import Sitting, StudyFolder, run_study

            with closing(StudyFolder(out, job, options["resume"], options["overwrite"])) as folder:
                if folder.finished_run():
                    return say(f"The study in {out} has already finished.")
                with listening(folder.state.sites or names) as grid:
                    outcome = run_study(
                        Sitting(grid, count or len(names), names, wait, progress), folder, starting_model
                    )
            return show_study(outcome, out)
        if job.lacks_source:
            raise InputError("--mode transfer needs --source, the name of the site that has the labels.")
        store = Store(out, job, options["resume"], options["overwrite"])
        click.get_current_context().call_on_close(store.close)
        if store.checkpoint.sites_told:
            return say(f"The run in {out} has already finished.")
        setup = Setup(
            store=store, sites=count or len(names), names=names, wait=wait, start=starting_model(job), progress=progress
        )
    with listening(setup.store.checkpoint.invited or setup.names) as grid:
        result = run(grid, setup)
    if out and not options["score"]:
        show_result(result, out)
    return None


@click.command(short_help="Serve one site's table to a run.")
@table_options
@click.option("--server", "address", required=True, metavar="HOST:PORT", help="The server to dial.")
@kit_option
@insecure_option
@click.option("--name", help="The site's name, with --insecure. Default: the file's stem.")
@policy_option
@click.option("--study", type=shared.PATH, metavar="TOML", help="Serve this study, and refuse anything else.")
@click.option("--audit", type=shared.PATH, metavar="FILE", help="Append a line here for each request and its answer.")
@shared.out_option(required=False, text="A folder that receives the model.")
@shared.overwrite_option
@click.option("--predictions", type=shared.PATH, metavar="CSV", help="Where the label holder receives joint scores.")
@click.option("--keep-serving", is_flag=True, help="Serve run after run, and read FILE anew for each.")
@click.option(
    "--na", multiple=True, metavar="COLUMN=VALUE", help="A code that means missing in that column here. Repeatable."
)
@click.option(
    "--backend", type=click.Choice(["auto", "numpy", "numba", "torch"]), default="auto", help="Overrides the job's."
)
@click.option("--device", default="cpu", show_default=True, help="For the torch backend, such as cuda.")
@wait_option
@keepalive_option
@shared.recode_option
@shared.read_options
def client(file: Path | None, address: str, **options: Any) -> int:
    """Join a run as one site. The exit status is the run's."""
    from silofit_client.runtime.connection import Dial
    from silofit_client.runtime.serving import serve_one_run
    from silofit_client.settings import SiteSettings, memory_of
    from silofit_common.design.plan import Cleaning
    from silofit_common.job import by_column

    if process.is_command:
        process.settle_arrow()
    split_address(address)
    _kit(options["kit"], options["insecure"], site=True)
    own = {"data": file, "reading": shared.reading_from(options), "memory": memory_of(options["memory"])}
    gate = SiteSettings.model_validate(options | own).open()
    site = gate.site
    if options["name"] and site_name(options["name"]) != site.name:
        raise InputError(f"A site's name is its certificate's, which is '{site.name}'. Leave out --name.")
    if file and site.predictions and site.predictions.resolve() == file.resolve():
        raise InputError("--predictions would replace the site's own table. Choose another file.")
    for column, codes in by_column(site.na).items():
        cells = sum(int(site.head()[column].holding(code).sum()) for code in codes)
        say(
            f"--na matches {counted(cells, 'cell')} of column "
            f"'{site.head()[column].name}'{' at its start' * site.is_large}."
        )
    site.source.clean(site.head(), Cleaning(), site.na)
    for doubt in gate.policy.doubts(site.head()):  # a file that cannot be read fails here, not after the wait
        say(doubt)
    if gate.rules.guards and gate.policy.ledger:
        with gate.rules.ledger.transaction():
            pass  # one that cannot be used fails here too
    gate.private.budget.entries()
    if gate.audit:
        gate.audit.parent.mkdir(parents=True, exist_ok=True)
        gate.audit.touch()
    dial = Dial(address, site.name, site.kit, options["wait"], options["keepalive"], options["keep_serving"])
    while True:
        if options["keep_serving"]:
            site.forget()
        if options["study"]:
            from silofit.deploy.approving import permits_of, read_study

            gate.permits = permits_of(read_study(options["study"]), site)
        finished = serve_one_run(gate, dial, say)
        say(f"error: The run failed. {finished.message}" if finished.status else "The run has finished.")
        if not options["keep_serving"]:
            return finished.status
        dial = replace(dial, wait=0)
        time.sleep(PAUSE_AFTER_FAILURE if finished.status else 0)


@click.command(short_help="Show a site's spent privacy budget, or what an ε would buy.")
@click.option("--policy", type=shared.PATH, metavar="TOML", help="Show what this site has spent, and on what.")
@click.option("--epsilon", type=click.FloatRange(1e-3, 100), metavar="E", help="Estimate the accuracy at this ε.")
@click.option("--dp-delta", type=click.FloatRange(1e-15, 0.01), default=1e-6, show_default=True, metavar="D")
@click.option("--rows", type=click.IntRange(1), metavar="N", help="The rows at all the sites together.")
@click.option("--terms", type=click.IntRange(1), default=10, show_default=True, metavar="P", help="The model's terms.")
@click.option(
    "--sites", type=click.IntRange(1), default=1, metavar="K", help="With --honest-sites, if not all share the noise."
)
@click.option("--honest-sites", type=click.IntRange(1), metavar="H", help="Those that share it. Without masking, 1.")
def budget(policy: Path | None, epsilon: float | None, dp_delta: float, rows: int | None, **options: Any) -> None:
    """Neither spends anything."""
    from silofit.deploy.spending import forecast_text, spending_text
    from silofit_client.release.policy import Policy

    if (epsilon is None) != (rows is None) or not (policy or epsilon):
        raise InputError("Give --policy FILE for what is spent, or --epsilon and --rows for an estimate.")
    if policy:
        click.echo(printable(spending_text(Policy.load(policy))))
    if epsilon and rows:
        dilution = max(options["sites"] / (options["honest_sites"] or options["sites"]), 1.0)
        click.echo(forecast_text(epsilon, dp_delta, rows, options["terms"], dilution))
