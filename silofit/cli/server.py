"""`silofit server`"""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import click

from silofit.cli import options as shared
from silofit.cli.showing import show_outcome
from silofit.launch import process
from silofit_common.console import begin_log, printable, say
from silofit_common.errors import InputError
from silofit_common.limits import MAX_SITES
from silofit_common.names import site_name
from silofit_common.wire.transport import split_address


@click.command(short_help="Coordinate a run. The sites dial in.")
@click.option("--listen", required=True, metavar="HOST:PORT", help="Such as 0.0.0.0:7443.")
@click.option("--sites", "count", type=click.IntRange(1), metavar="K", help="Start once this many sites have joined.")
@click.option(
    "--site", "names", multiple=True, metavar="NAME", help="Or admit only these sites, and wait for each. Repeatable."
)
@shared.kit_option
@shared.insecure_option
@shared.out_option(required=False)
@shared.resume_option
@shared.overwrite_option
@shared.wait_option
@shared.keepalive_option
@click.option(
    "--score", type=shared.PATH, metavar="MODEL", help="Score jointly with this vertical model, instead of fitting."
)
@shared.screen_option
@click.option("--keep-serving", is_flag=True, help="Stay up, and run the studies that analysts submit.")
@shared.job_options
def server(
    listen: str, count: int | None, names: tuple[str, ...], out: Path | None, wait: float, **options: Any
) -> None:
    """Wait for the sites, run the job, and write the model. Or, with --keep-serving, serve a consortium."""
    process.skip_unused_imports()
    from silofit.launch.local import starting_model
    from silofit_common.results.loading import load_model
    from silofit_common.spec.options import check_no_rule_is_named
    from silofit_server.grids.grpc_grid import GrpcGrid
    from silofit_server.session.progress import on_standard_error
    from silofit_server.study.folders import StudyFolder
    from silofit_server.study.sites import ConnectedSites, model_to_score

    split_address(listen)
    names = tuple(dict.fromkeys(map(site_name, names)))
    progress = on_standard_error()
    if max(count or 0, len(names)) > MAX_SITES:
        raise InputError(f"A run takes at most {MAX_SITES:,} sites.")
    kit = shared.kit_from(options["kit"], options["insecure"], "server")

    if options["keep_serving"]:
        from silofit_server.consortium.service import keep_serving

        if kit is None or out is None:
            raise InputError("--keep-serving needs --out, and --kit, since analysts are known by their certificates.")
        of_one_run = (count, names, *(options[name] for name in ("config", "score", "screen", "overwrite")))
        if any(of_one_run) or shared.given_job_options(options):
            raise InputError(
                "With --keep-serving, the studies and their sites come from `silofit submit`. Give no job."
            )
        if process.is_command:
            begin_log()
            process.share_one_heap()
        keep_serving(listen, kit, out, options["keepalive"], say)

    @contextmanager
    def listening(roster: Sequence[str]) -> Iterator[ConnectedSites]:
        with GrpcGrid(listen, kit, roster or None, options["keepalive"], progress.say) as grid:
            say(
                f"Listening on {listen.rpartition(':')[0]}:{grid.port} {'with mutual TLS' if kit else 'in plain text'}."
            )
            yield ConnectedSites(grid, count or len(names), names, wait, progress)

    if options["score"]:
        model = model_to_score(load_model(options["score"]))
        with listening(names or tuple(model.sites)) as connected:
            connected.score(model)
        return

    study = shared.study_from(options)
    for job in study.analyses.values():
        check_no_rule_is_named(job.options)
    if not (count or names) or (count and names and count != len(names)):
        raise InputError("Give either --sites K, or a --site NAME for each site.")
    if options["screen"]:
        with listening(names) as connected, connected.ending_on_error(stay_if_some_are_away=True):
            participants = connected.screen(study)
        click.echo(printable(participants.in_words()))
        return
    if out is None:
        raise InputError("Give --out DIR, the folder for the model.")
    if any(job.analysis.lacks_source for job in study.analyses.values()):
        raise InputError("--mode transfer needs --source, the name of the site that has the labels.")
    with closing(StudyFolder(out, study, options["resume"], options["overwrite"])) as folder:
        if folder.earlier_outcome(say, sites_may_wait=True):
            return
        with listening(folder.roster or names) as connected:
            outcome = folder.run(connected, starting_model)
    show_outcome(outcome, out)
