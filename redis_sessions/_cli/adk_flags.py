"""The flags of `adk api_server` that `serve` has too. Most are keywords of `get_fast_api_app`."""

import inspect
import pkgutil
from collections.abc import Callable, Iterable
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click
from google.genai import types

from .shell import with_options

if TYPE_CHECKING:
    from google.adk.cli.utils.base_agent_loader import BaseAgentLoader

Command = TypeVar("Command", bound=Callable[..., Any])

_TRIGGER_SOURCES = click.Choice(["pubsub", "eventarc"])
_NEEDS = {
    "task_store_uri": "a2a",
    "trigger_oidc_audience": "trigger_sources",
    "trigger_oidc_service_accounts": "trigger_oidc_audience",
    "express_mode": "gemini_enterprise_app_name",
}


def _names(ctx: click.Context, flag: click.Parameter, given: Iterable[str]) -> list[str]:
    lists = ([each] if each.startswith("regex:") else each.split(",") for each in given)
    names = [name.strip() for each in lists for name in each]
    if not all(names):  # an unset shell variable must not turn a check off
        raise click.BadParameter("a name is empty")
    return names


def _trigger_sources(ctx: click.Context, flag: click.Parameter, given: Iterable[str]) -> list[str]:
    return [_TRIGGER_SOURCES.convert(name, flag, ctx) for name in _names(ctx, flag, given)]


def _text(given: str) -> str:
    if not given.strip():
        raise ValueError("it is empty")
    return given


def _avatar(given: str) -> types.AvatarConfig:
    try:
        text = given if given.lstrip().startswith("{") else Path(given).read_text("utf-8-sig")
    except OSError as error:
        raise ValueError(str(error)) from None
    return types.AvatarConfig.model_validate_json(text)


def _switch(name: str, help: str) -> Callable[[Command], Command]:
    return click.option(name, is_flag=True, default=None, help=help)


def _value(name: str, metavar: str, help: str, **more: Any) -> Callable[[Command], Command]:
    more.setdefault("type", _text)
    return click.option(name, metavar=metavar, help=help, **more)


def _list(
    name: str, metavar: str, help: str, callback: Any = _names
) -> Callable[[Command], Command]:
    return _value(name, f"{metavar},...", help, multiple=True, callback=callback)


def adk_flags(command: Command) -> Command:
    """A flag that is not given is None or empty, and leaves ADK's default as it is."""
    flags: list[Callable[[Command], Command]] = [
        _list("--allow-origins", "ORIGIN", "Whose pages may call the server; or regex:PATTERN."),
        _value("--url-prefix", "PATH", "Where a proxy mounts the server."),
        _switch("--auto-create-session", "Create a session that a run names, if it is missing."),
        _value("--artifact-service-uri", "URI", "Where artifacts are kept: ADK's URI or ours."),
        _value("--memory-service-uri", "URI", "Where memories are kept: ADK's URI or ours."),
        _value("--eval-storage-uri", "URI", "Where --web keeps evaluations."),
        click.option(
            "--use-local-storage/--no-use-local-storage",
            default=None,
            help="With --no-share-all, keep artifacts in .adk (the default), or in memory.",
        ),
        _list("--extra-plugins", "MODULE.NAME", "Plugin classes or instances for every agent."),
        click.option(
            "--a2a", is_flag=True, help="Serve each agent with an agent.json at /a2a/APP."
        ),
        _value("--task-store-uri", "URI", "A database that gets a copy of each A2A task."),
        _list(
            "--trigger-sources", "SOURCE", "Serve pubsub or eventarc triggers.", _trigger_sources
        ),
        _value("--trigger-oidc-audience", "AUDIENCE", "Demand a Google-signed token of triggers."),
        _list("--trigger-oidc-service-accounts", "EMAIL", "Whose tokens triggers may carry."),
        _value("--max-llm-calls", "N", "The most model calls in a run; 0 for no limit.", type=int),
        _value("--avatar-config", "JSON|FILE", "The avatar of live video sessions.", type=_avatar),
        _value("--gemini-enterprise-app-name", "APP", "Serve the reasoning-engine routes for it."),
        _switch("--express-mode", "Use GOOGLE_API_KEY for those routes."),
        _switch("--trace-to-cloud", "Send traces to Cloud Trace."),
        _switch("--otel-to-cloud", "Send OpenTelemetry data to Google Cloud Observability."),
        _list("--enable-features", "NAME", "Turn features of ADK on."),
        _list("--disable-features", "NAME", "Turn features of ADK off."),
    ]
    return with_options(command, flags)


def apply_flags(agents_dir: Path, flags: dict[str, Any]) -> dict[str, Any]:
    """Sets ADK's features, and gives the other flags as keywords for `create_app`."""
    from google.adk.cli.fast_api import get_fast_api_app

    from ..server import create_app

    known = {
        *inspect.signature(create_app).parameters,
        *inspect.signature(get_fast_api_app).parameters,
    }
    given = {name: value for name, value in flags.items() if value not in (None, [])}
    _set_features(given.pop("enable_features", []), is_on=True)
    _set_features(given.pop("disable_features", []), is_on=False)
    for name in given:
        if name not in known:
            raise click.UsageError(f"{_flag(name)} needs a newer google-adk than {_installed()}")
        if name in _NEEDS and not given.get(_NEEDS[name]):
            raise click.UsageError(f"{_flag(name)} needs {_flag(_NEEDS[name])}")
    cards = [*agents_dir.glob("agent.json"), *agents_dir.glob("*/agent.json")]
    if given.get("a2a") and not cards:
        raise ValueError(f"--a2a found no agent with a card, agent.json, in {agents_dir}")
    return given


def check_plugins(names: Iterable[str], loader: "BaseAgentLoader") -> None:
    """ADK only logs a plugin that it cannot load, and would serve the agents without it."""
    from google.adk.plugins import BasePlugin

    for name in names:
        apps = loader.list_agents()
        try:
            for app in apps:
                if len(apps) == 1 or name.startswith(f"{app}."):
                    loader.load_agent(app)  # first, as ADK does, for its .env and its import path
            plugin = pkgutil.resolve_name(":".join(name.rsplit(".", 1)))
            if isinstance(plugin, type) and issubclass(plugin, BasePlugin):
                plugin = plugin(name=name)
        except Exception as error:
            raise ValueError(f"The plugin {name} cannot be loaded: {error}") from None
        if not isinstance(plugin, BasePlugin):
            raise ValueError(f"{name} is not a plugin, or a class of plugins")


def _set_features(names: Iterable[str], *, is_on: bool) -> None:
    from google.adk.features import FeatureName, override_feature_enabled

    for name in names:
        if name not in {each.value for each in FeatureName}:
            raise click.UsageError(f"google-adk {_installed()} has no feature {name}")
        override_feature_enabled(FeatureName(name), is_on)


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _installed() -> str:
    return version("google-adk")
