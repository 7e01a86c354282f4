"""The flags of `serve` that choose a login."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import click

from .._common.addresses import is_loopback
from .._runs.model import MAX_PER_USER
from .shell import with_options

if TYPE_CHECKING:
    from ..server import JwtAuth

F = TypeVar("F", bound=Callable[..., Any])

_OF_JWT_AUTH = "issuer", "audience", "jwks_url", "header", "operators"


def _operators(ctx: click.Context, flag: click.Parameter, given: Iterable[str]) -> Any:
    values: dict[str, list[str]] = {}
    for claim, is_pair, value in (each.partition("=") for each in given):
        if not is_pair:
            raise click.BadParameter("it takes CLAIM=VALUE")
        values.setdefault(claim, []).append(value)
    return values or None


def _globs(flag: str, name: str, help: str) -> Callable[[F], F]:
    return click.option(flag, name, multiple=True, metavar="GLOB", help=f"{help} Can be repeated.")


def login_options(command: F) -> F:
    options: list[Callable[[F], F]] = [
        click.option("--auth-issuer", "issuer", metavar="URL", help="Who issues callers' tokens."),
        click.option("--auth-audience", "audience", help="Whom those tokens must be for."),
        click.option(
            "--auth-jwks-url",
            "jwks_url",
            metavar="URL",
            help="The issuer's keys, if it has no OpenID Connect discovery.",
        ),
        click.option(
            "--auth-header", "header", metavar="NAME", help="In place of the Authorization header."
        ),
        click.option(
            "--auth-operator",
            "operators",
            multiple=True,
            callback=_operators,
            metavar="CLAIM=VALUE",
            help="A token with this claim may act for every user. Can be repeated.",
        ),
        _globs(
            "--client-state",
            "client_state",
            "A state key that end users, or pages by AG-UI, may write.",
        ),
        _globs("--client-tool", "client_tools", "A tool that end users may confirm or answer."),
        click.option(
            "--max-per-user",
            type=click.IntRange(1),
            default=MAX_PER_USER,
            show_default=True,
            metavar="N",
            help="The runs, and the streams, that one end user may have on this replica.",
        ),
        click.option(
            "--no-auth", is_flag=True, help="Serve anyone: something in front checks callers."
        ),
    ]
    return with_options(command, options)


def take_auth(flags: dict[str, Any], host: str) -> "JwtAuth | Literal[False] | None":
    """Removes the flags that make up `create_app`'s `auth`."""
    from ..server import JwtAuth

    given = {name: value for name in _OF_JWT_AUTH if (value := flags.pop(name)) is not None}
    if flags.pop("no_auth"):
        if given or flags["client_tools"] or (flags["client_state"] and not flags["ag_ui"]):
            raise click.UsageError(
                "--no-auth lets anyone do anything, so it takes no login's flags"
            )
        return False
    if not given:
        if not is_loopback(host):
            raise click.UsageError(
                f"With no login, anyone who reaches --host {host} could act as any user. Give "
                "--auth-issuer and --auth-audience, or --no-auth if something in front "
                "checks callers"
            )
        return None
    if not given.keys() >= {"issuer", "audience"}:
        raise click.UsageError("A login needs both --auth-issuer and --auth-audience")
    return JwtAuth(**given)
