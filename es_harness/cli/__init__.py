"""The command-line interface. Progress goes to stderr and results to stdout."""

import io
import logging
import os
import signal
import sys

import click

from es_harness import __version__
from es_harness.cli import analyse, demo, read, record, share, studies, vectors
from es_harness.cli.common import store_option
from replay.errors import Error, Refused

COMMANDS_BY_TASK = {
    "Record": ("demo", "run", "fork", "resume", "doctor", "wording", "vector"),
    "Run a study": ("study", "worker"),
    "Read": ("ls", "show", "view", "events", "checkpoints", "diff"),
    "Check": ("replay", "verify", "audit"),
    "Analyse": ("report", "ratings"),
    "Share": ("export", "pack", "import"),
}


class TaskGroupedCommands(click.Group):
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for task, names in COMMANDS_BY_TASK.items():
            with formatter.section(task):
                formatter.write_dl([(name.ljust(11), self.commands[name].get_short_help_str(90)) for name in names])


@click.group(
    cls=TaskGroupedCommands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110}
)
@click.version_option(__version__, prog_name="es-harness")
@store_option
def cli(store: str | None) -> None:
    """Record, replay and fork experiments on a model that can inspect its own inference.

    RUN is a run ID or a unique prefix of one. A command that accepts several runs also accepts a quoted glob.
    """


for module in (demo, record, read, share, analyse, studies, vectors):
    for command in module.COMMANDS:
        cli.add_command(command)


def main() -> None:
    """Run the CLI. Exit with 0 on success, 1 for a failed run or check, and 2 for a usage error."""
    for signal_number in (signal.SIGTERM, getattr(signal, "SIGHUP", None)):  # Windows has no SIGHUP.
        if signal_number and signal.getsignal(signal_number) == signal.SIG_DFL:  # Keep SIG_IGN under nohup.
            signal.signal(signal_number, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    logger = logging.getLogger("es_harness")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    try:
        sys.exit(cli(prog_name="es-harness", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(2)
    except click.ClickException as error:
        _exit_with_error(error.format_message(), error.exit_code)
    except click.Abort:
        _exit_with_error("interrupted", 1)
    except Error as error:
        _exit_with_error(str(error), 2 if isinstance(error, Refused) else 1)
    except OSError as error:
        _exit_with_error(f"{error.strerror or error}{f': {os.fsdecode(error.filename)}' if error.filename else ''}", 1)


def _exit_with_error(message: str, exit_code: int) -> None:
    from es_harness.projections.text import escape_controls

    click.echo(f"Error: {escape_controls(message)}", err=True)
    sys.exit(exit_code)
