"""The flags of `serve` that govern runs. Each is named as its keyword of `create_app`."""

from collections.abc import Callable
from typing import Any, TypeVar, get_args

import click

from .._runs.model import MAX_RUNS, OnBusy
from .shell import with_options

F = TypeVar("F", bound=Callable[..., Any])


def _duration(flag: str, default: float, help: str, *, may_be_0: bool = False) -> Callable[[F], F]:
    kind = click.FloatRange(0, min_open=not may_be_0)
    return click.option(
        flag, type=kind, default=default, show_default=True, metavar="SECONDS", help=help
    )


def _choice(flag: str, choices: tuple[str, ...], help: str) -> Callable[[F], F]:
    kind = click.Choice(choices)
    return click.option(flag, type=kind, default=choices[0], show_default=True, help=help)


def run_options(command: F) -> F:
    options: list[Callable[[F], F]] = [
        _duration("--turn-lease", 10, "How long after a replica dies another takes its turns."),
        _duration("--shutdown-grace", 7, "How long turns may go on after SIGTERM.", may_be_0=True),
        _duration("--run-timeout", 3600, "How long a run may take, over all its attempts."),
        _choice(
            "--on-disconnect",
            ("continue", "abort"),
            "What a run of /run or /run_sse does when its client leaves.",
        ),
        _choice("--on-busy", get_args(OnBusy), "What a run or a rewind does on a busy session."),
        click.option(
            "--repeatable-tool",
            "repeatable_tools",
            multiple=True,
            metavar="GLOB",
            help="A tool that may run again after an interruption. Can be repeated.",
        ),
        click.option(
            "--max-runs",
            type=click.IntRange(1),
            default=MAX_RUNS,
            show_default=True,
            metavar="N",
            help="With so many runs under way or waiting, refuse new ones with a 429.",
        ),
        click.option(
            "--tool-threads",
            type=click.IntRange(1),
            metavar="N",
            help="Run synchronous tools in a pool of so many threads.",
        ),
    ]
    return with_options(command, options)
