"""`runs`."""

import contextlib
from collections.abc import AsyncIterator
from typing import Any, get_args

import click
from google.genai.types import FunctionCall

from .. import _adk
from .._backend import Backend
from .._codec.events import to_document
from .._common.errors import no_run
from .._common.limits import MAX_PAGE
from .._runs.client import RunClient
from .._runs.index import RunFilter, RunIndex
from .._runs.model import Frame, Run, Status, run_fields
from .._state.records import storable
from .._store.executor import CheckLayout
from .._store.keys import Owner
from . import shell
from .browsing import print_event
from .display import as_text, masked, moment, print_json, print_table, say, warn

_OPTIONAL = "Task", "Waits for"
_UNFINISHED = RunFilter(frozenset(["queued", "running"]))
_MOST_COUNTED = 100


@click.command()
@click.argument("app")
@click.argument("user", required=False)
@click.argument("session", required=False)
@click.argument("run_id", metavar="[RUN]", required=False)
@click.option(
    "--status",
    multiple=True,
    metavar="STATUS",
    help=f"Only these, with commas between: {', '.join(get_args(Status))}.",
)
@click.option("--waiting", is_flag=True, help="Only runs with a call that waits for an answer.")
@click.option("--since", metavar="TIME", help="Only runs accepted since, such as 1h or 2026-05-01.")
@click.option(
    "--follow", "-f", is_flag=True, help="Print a run's or a session's output as it comes."
)
@click.option("--after", metavar="CURSOR", help="Follow from behind a frame that --json printed.")
@click.option("--cancel", is_flag=True, help="Stop the run, on whichever replica has it.")
@click.option("--limit", type=click.IntRange(1), default=50, show_default=True, metavar="N")
@shell.json_option
@shell.url_option
@shell.archive_option
def runs(
    app: str,
    user: str | None,
    session: str | None,
    run_id: str | None,
    status: tuple[str, ...],
    waiting: bool,
    since: str | None,
    follow: bool,
    after: str | None,
    cancel: bool,
    limit: int,
    as_json: bool,
    url: str,
    archive: str | None,
) -> None:
    """List runs, or follow or cancel one. With no filter, an app or a user has the unfinished."""
    try:
        wanted = RunFilter.checked(status, waiting or None, since)
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    if wanted != RunFilter() and (follow or run_id is not None):
        raise click.UsageError("--status, --waiting and --since take no RUN and no --follow")
    if cancel and (follow or run_id is None):
        raise click.UsageError("--cancel needs APP USER SESSION RUN, and no --follow")
    if follow and session is None:
        raise click.UsageError("--follow needs APP USER SESSION")
    if after is not None and not follow:
        raise click.UsageError("--after needs --follow")
    backend = Backend(url, keywords={"archive": archive})
    client, owner = RunClient(backend), backend.owner(app, user, session)

    async def work() -> None:
        try:
            if follow:
                await _follow(client, owner, run_id, after, as_json)
            elif run_id is None:
                await _list(client, backend, owner, wanted, limit, as_json)
            else:
                await _one(client, owner, run_id, cancel, as_json)
        finally:
            await client.close()

    shell.run(backend, work())


async def _list(
    client: RunClient, backend: Backend, owner: Owner, wanted: RunFilter, limit: int, as_json: bool
) -> None:
    index, size = RunIndex(backend), min(limit + 1, MAX_PAGE)
    if wanted != RunFilter():
        found = await _first(limit + 1, index.newest(owner, wanted, size))
        nothing = "No such runs."
    elif owner.session is None:
        found = await _first(limit + 1, index.newest(owner, _UNFINISHED, size))
        nothing = "No unfinished runs."
        await _point_to_trouble(index, owner)
    else:
        found = await _first(limit + 1, client.newest(owner, size))
        nothing = f"No runs on {owner}."
    if (
        not found
        and (await backend.executor.run(CheckLayout(), backend.owner(owner.app))).status != "ok"
    ):
        warn(f"This store has no app {owner.app!r}.")
    if len(found) > limit:
        warn(f"These are the newest {limit:,}; raise --limit for more.")
    if as_json:
        print_json([_fields(owner, run) for run in found[:limit]])
    elif found:
        _print_runs(found[:limit])
    else:
        say(nothing, stderr=True)


async def _first(count: int, newest: AsyncIterator[Run]) -> list[Run]:
    found = []
    async for run in newest:
        found.append(run)
        if len(found) == count:
            break
    return found


async def _point_to_trouble(index: RunIndex, owner: Owner) -> None:
    wanted = RunFilter.checked("failed,interrupted", None, "1d")
    if counts := await index.count(owner, wanted, _MOST_COUNTED):
        warn(
            f"In the last day{', at least' if counts.total() == _MOST_COUNTED else ''} "
            f"{counts['failed']} failed and {counts['interrupted']} were interrupted. "
            "List them with --status failed,interrupted."
        )


async def _one(client: RunClient, session: Owner, run_id: str, cancel: bool, as_json: bool) -> None:
    run = await (client.cancel if cancel else client.get)(session, run_id)
    if run is None:
        raise no_run(run_id, session)
    if as_json:
        print_json(_fields(session, run))
    else:
        _print_runs([run])
    if cancel and run.ended_at is None:
        warn("The run has not stopped yet. It will once a replica of its app can act on it.")
    elif cancel and run.status != "cancelled":
        warn("The run had already ended.")


def _fields(owner: Owner, run: Run) -> dict[str, Any]:
    return {"app_name": owner.app, **masked(run_fields(run))}


def _print_runs(found: list[Run]) -> None:
    rows = [*map(_cells, found)]
    header = [name for name in rows[0] if name not in _OPTIONAL or any(row[name] for row in rows)]
    print_table(header, [[row[name] for name in header] for row in rows])


def _cells(run: Run) -> dict[str, str]:
    took = f"{run.ended_at - run.started_at:.1f} s" if run.started_at and run.ended_at else ""
    return {
        "User": run.user_id,
        "Session": run.session_id,
        "Run": run.id,
        "Status": run.status,
        "Attempt": str(run.attempt),
        "Created": moment(run.created_at),
        "Took": took,
        "Replica": run.replica or "",
        "Error": run.error or "",
        "Task": run.task_id or "",
        "Waits for": "; ".join(map(_as_question, run.waiting_for)),
    }


def _as_question(call: FunctionCall) -> str:
    match call.args:
        case {"originalFunctionCall": {"name": str(tool)} as asked}:
            about = f"{tool}({as_text(asked.get('args') or {})})"
        case args:
            about = "" if call.name == _adk.CREDENTIAL_CALL or not args else as_text(args)
    return f"{call.name} {call.id} {about}".strip()


async def _follow(
    client: RunClient, session: Owner, run_id: str | None, after: str | None, as_json: bool
) -> None:
    async with contextlib.aclosing(client.follow(session, run_id, after)) as frames:
        async for frame in frames:
            if frame is None:
                say(("Following. Ctrl-C stops following, not the run.", "dim"), stderr=True)
            elif frame.kind != "start" or run_id is None:
                _print_frame(session, frame.opened(), as_json)


def _print_frame(session: Owner, frame: Frame, as_json: bool) -> None:
    event, run = frame.event, frame.run
    document = event and masked(to_document(event, storable(event.actions.state_delta)))
    if as_json:
        fields = {"event": document, "run": run and _fields(session, run)}
        print_json({"kind": frame.kind, "cursor": frame.cursor, **fields})
    elif run:
        outcome = "started" if frame.kind == "start" else run.status
        say((f"Run {run.id} {outcome}", "bold"), (f": {run.error}" if run.error else "", "red"))
    elif frame.kind == "restart":
        say(("The run lost its replica, and goes on.", "yellow"))
    elif document and not document.get("partial"):  # a whole event repeats its partial ones
        print_event(document)
