"""The ``sk-textcnn`` command group. Commands import NumPy and heavier packages only when run."""

import os
import signal
import sys
import warnings
from io import TextIOWrapper
from typing import Any

import click

from sk_textcnn.cli.compare import compare
from sk_textcnn.cli.evaluate import evaluate
from sk_textcnn.cli.export import export
from sk_textcnn.cli.io.writers import TEXT_OUTPUT
from sk_textcnn.cli.predict import predict
from sk_textcnn.cli.train import train


class CommandGroup(click.Group):
    """Reports each warning and error on one line, without a traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        if isinstance(sys.stdout, TextIOWrapper):  # Write UTF-8 in every locale.
            sys.stdout.reconfigure(**TEXT_OUTPUT)
        if os.getpid() == 1:  # In a container, PID 1 ignores a signal that has no handler.
            signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
        shown_warnings = set()

        def show_warning(message: Any, *details: Any) -> None:
            if (line := _format_error(message)) not in shown_warnings:
                shown_warnings.add(line)
                click.echo(f"Warning: {line}", err=True)

        try:
            with warnings.catch_warnings():
                warnings.showwarning = show_warning  # type: ignore[assignment]
                return super().invoke(ctx)
        except BrokenPipeError:  # The consumer closed the pipe, as head does.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return None
        except (ImportError, MemoryError, OSError, ValueError) as error:
            raise click.ClickException(_format_error(error)) from error


def _format_error(error: Any) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    return " ".join(str(error).splitlines()) or type(error).__name__


@click.group(
    cls=CommandGroup,
    commands=[compare, train, evaluate, predict, export],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="sk-textcnn", prog_name="sk-textcnn")
def main() -> None:
    """Classify English or Chinese texts with a TextCNN.

    Files may be CSV, TSV, JSON Lines, Excel, Parquet, or in fastText's format.
    """
