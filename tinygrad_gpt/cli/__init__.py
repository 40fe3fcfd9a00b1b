"""The `tinygrad-gpt` command.

To add a command, write a file here with a function `command`, and name the file in COMMANDS. The function parses,
calls the library and prints. It imports the library in its body, so that `--help` and the other commands start fast.
"""

import contextlib
import importlib
import io
import os
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

import tinygrad_gpt
from tinygrad_gpt.backend import DeviceError
from tinygrad_gpt.cli.importing import with_import_flag
from tinygrad_gpt.cli.options import print_error

COMMANDS = ("train", "sample", "chat", "eval", "prepare", "plot", "analyze", "inspect", "export")
# What the library raises for a user's mistake. Each message gives the cause and the remedy.
MISTAKES = (ValueError, OSError, MemoryError, FloatingPointError, ImportError, DeviceError)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"tinygrad-gpt {tinygrad_gpt.__version__}")
        raise typer.Exit


def _about(
    version: Annotated[bool, typer.Option("--version", help="Show the version.", callback=_show_version)] = False,
) -> None:
    """Train GPT-2 and its relatives, and sample from them."""


def build_app() -> typer.Typer:
    app = typer.Typer(
        callback=_about,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    )
    for name in COMMANDS:
        app.command(name)(with_import_flag(importlib.import_module(f"{__name__}.{name}").command))
    return app


def main(arguments: Sequence[str] | None = None) -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")  # a console that lacks a character shows "?"
    try:
        build_app()(arguments, prog_name="tinygrad-gpt")
    except MISTAKES as error:
        with contextlib.suppress(OSError):
            print_error(error)
        sys.exit(1)
    finally:
        _drop_unwritable_output()


def _drop_unwritable_output() -> None:
    """Python would try again at exit, and turn a closed pipe into a failure."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
