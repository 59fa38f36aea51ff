"""Registers the commands, and turns errors into a message and an exit status."""

import atexit
import errno
import gc
import logging
import os
import sys
from functools import partial
from typing import Annotated

import typer

from pcir_cli.commands.calibrate import calibrate
from pcir_cli.commands.demo import demo
from pcir_cli.commands.doctor import doctor
from pcir_cli.commands.evaluate import compare, evaluate
from pcir_cli.commands.experiment import experiment
from pcir_cli.commands.export import export
from pcir_cli.commands.import_model import import_model
from pcir_cli.commands.inspect import inspect
from pcir_cli.commands.score import score
from pcir_cli.commands.serve import ServeCommand, rollback, serve, store
from pcir_cli.commands.slide import slide, tile
from pcir_cli.commands.train import train
from pcir_cli.tables import echo

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="rich",
)

_making, _using, _serving, _checking = (
    partial(app.command, rich_help_panel=topic)
    for topic in ("Make a model", "Use it", "Serve it", "Try and check")
)
_making()(train)
_making("import")(import_model)
_making()(evaluate)
_making()(calibrate)
_making()(compare)
_making()(export)
_using()(slide)
_using()(score)
_using()(tile)
_using()(inspect)
_serving(cls=ServeCommand)(serve)
_serving()(store)
_serving()(rollback)
_checking()(demo)
_checking()(doctor)
_checking()(experiment)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        typer.echo(f"pcir {version('pcir')}")
        raise typer.Exit


@app.callback()
def _pcir(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Anomaly detection for histology that holds up at a hospital it has never seen.

    Research software, not a medical device.
    """


class _StandardError(logging.Handler):
    """Looks the stream up for each line, since a progress bar swaps it to stay below the log."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno == logging.WARNING else ""
        echo(prefix + self.format(record), err=True)


def main() -> None:
    """Run the `pcir` command."""
    # Each of these saves a tenth of a second: collecting garbage while modules load and at the
    # exit, and OpenBLAS's threads spinning when they have no work.
    gc.set_threshold(10_000)
    atexit.register(gc.freeze)
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")
    for package in ("pcir", "pcir_training", "pcir_cli"):
        logger = logging.getLogger(package)
        logger.handlers, logger.propagate = [_StandardError()], False
        logger.setLevel(logging.INFO)
    try:
        app(prog_name="pcir")
    except OSError as error:
        item = f"{error.filename}: " if error.filename else ""
        echo(f"Error: {item}{error.strerror or error}", err=True)
        bad_paths = (errno.ENOENT, errno.EISDIR, errno.ENOTDIR, errno.EEXIST, errno.EACCES)
        sys.exit(2 if error.errno in bad_paths else 1)
    except Exception as error:
        from pcir.errors import PcirError

        if not isinstance(error, PcirError):
            raise
        echo(f"Error: {error}", err=True)
        sys.exit(error.exit_status)
