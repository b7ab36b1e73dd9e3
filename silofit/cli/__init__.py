"""The command line. A command imports what it needs when it runs, so that --help is quick."""

import io
import os
import signal
import sys

import click

import silofit
from silofit.cli import (
    approve,
    audit,
    check,
    client,
    compare,
    dictionary,
    export,
    fit,
    predict,
    provision,
    server,
    submit,
)
from silofit.launch.process import begin_command
from silofit_common.console import say
from silofit_common.errors import SilofitError

INTERRUPTED = 130


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(silofit.__version__, prog_name="silofit")
def cli() -> None:
    """Regression across organisations that cannot pool their rows."""


for _command in (
    fit.demo, fit.fit, fit.describe, provision.provision, dictionary.dictionary, check.check, server.server,
    client.client, submit.submit, submit.status, submit.withdraw, approve.approve, audit.audit, audit.budget,
    predict.predict, export.export, fit.validate, predict.calibrate, predict.adapt,
    compare.partition, compare.compare,
):  # fmt: skip
    cli.add_command(_command)


def main() -> None:
    begin_command()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up as on Ctrl-C
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="backslashreplace")
    sys.exit(status_of(None))


def status_of(arguments: list[str] | None) -> int:
    """Run a command. Every failure that a user can cause ends in one message and an exit status.

    With None, click takes the process's own arguments, and expands wildcards in them on Windows.
    """
    try:
        return int(cli.main(arguments, "silofit", standalone_mode=False) or 0)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return error.exit_code
    except click.ClickException as error:
        say(f"error: {error.format_message()}")
        return error.exit_code
    except (click.Abort, KeyboardInterrupt):
        say("Interrupted.")
        return INTERRUPTED
    except SilofitError as error:
        say(f"error: {error}")
        return error.status
    except MemoryError:
        say("error: This machine has run out of memory. Use fewer rows or columns.")
        return 1
    except ModuleNotFoundError as error:
        say(
            f"error: This needs '{error.name}', which a site's small install leaves out. Install silofit "
            "without --no-deps."
        )
        return 2
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except OSError as error:
        say(f"error: {error.filename or 'A file'} cannot be used: {error.strerror}.")
        return 1
