"""`runs`."""

import contextlib
import dataclasses
from collections.abc import AsyncIterator
from typing import Any

import click
from google.adk.errors.session_not_found_error import SessionNotFoundError

from .._backend import Backend
from .._codec.events import to_document
from .._common.errors import no_run
from .._common.limits import MAX_PAGE
from .._runs.client import RunClient
from .._runs.model import Frame, Run
from .._state.records import storable
from .._store.executor import CheckLayout
from .._store.keys import Owner
from .._turns import run_keys
from . import shell
from .browsing import print_event
from .display import masked, moment, print_json, print_table, say, warn

_HEADER = ["User", "Session", "Run", "Status", "Attempt", "Created", "Took", "Error"]


@click.command()
@click.argument("app")
@click.argument("user", required=False)
@click.argument("session", required=False)
@click.argument("run_id", metavar="[RUN]", required=False)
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
    follow: bool,
    after: str | None,
    cancel: bool,
    limit: int,
    as_json: bool,
    url: str,
    archive: str | None,
) -> None:
    """List a session's runs, or an app's or a user's unfinished ones. Follow or cancel one."""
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
                await _list(client, backend, owner, limit, as_json)
            else:
                await _one(client, owner, run_id, cancel, as_json)
        finally:
            await client.close()

    shell.run(backend, work())


async def _list(
    client: RunClient, backend: Backend, owner: Owner, limit: int, as_json: bool
) -> None:
    if owner.session is None:
        found = [each async for each in _unfinished(client, backend, owner)]
        found.sort(key=lambda each: each[1].created_at, reverse=True)
    else:
        found = []
        async for run in client.newest(owner, min(limit + 1, MAX_PAGE)):
            found.append((owner, run))
            if len(found) > limit:
                break
    if len(found) > limit:
        warn(f"These are the newest {limit:,}; raise --limit for more.")
    if as_json:
        print_json([_fields(*each) for each in found[:limit]])
    elif found:
        _print_runs(found[:limit])
    else:
        say("No unfinished runs." if owner.session is None else f"No runs on {owner}.", stderr=True)


async def _unfinished(
    client: RunClient, backend: Backend, owner: Owner
) -> AsyncIterator[tuple[Owner, Run]]:
    for session in await _busy_sessions(backend, owner):
        with contextlib.suppress(SessionNotFoundError):  # deleted since
            for run in await client.unfinished(session):
                yield session, run


async def _busy_sessions(backend: Backend, owner: Owner) -> list[Owner]:
    """From the schedules, which hold just the sessions that have unfinished runs."""
    partitions = [owner]
    if owner.user is None:
        partitions = [backend.keys.partition(owner.app, n) for n in backend.keys.partitions]
    members = set[bytes]()
    for partition in partitions:
        await backend.executor.run(CheckLayout(), partition)
        # Scores change with every renewal, so paging by score or rank could miss a session.
        schedule, cursor = run_keys.schedule(partition), None
        while cursor != b"0":
            command = ("ZSCAN", schedule, cursor or 0, "COUNT", 1000)
            cursor, entries = await backend.client.read(*command, slot=partition.slot)
            members.update(entries[::2])
    sessions = (backend.keys.session_named(owner.app, member) for member in members)
    return [session for session in sessions if owner.user in (None, session.user)]


async def _one(client: RunClient, session: Owner, run_id: str, cancel: bool, as_json: bool) -> None:
    run = await (client.cancel if cancel else client.get)(session, run_id)
    if run is None:
        raise no_run(run_id, session)
    if as_json:
        print_json(_fields(session, run))
    else:
        _print_runs([(session, run)])
    if cancel and run.ended_at is None:
        warn("The run has not stopped yet. It will once a replica of its app can act on it.")
    elif cancel and run.status != "cancelled":
        warn("The run had already ended.")


def _fields(session: Owner, run: Run) -> dict[str, Any]:
    ids = {"app_name": session.app, "user_id": session.user, "session_id": session.session}
    return ids | dataclasses.asdict(run)


def _print_runs(found: list[tuple[Owner, Run]]) -> None:
    if any(run.task_id for _, run in found):
        print_table([*_HEADER, "Task"], [[*_cells(s, run), run.task_id or ""] for s, run in found])
    else:
        print_table(_HEADER, [_cells(*each) for each in found])


def _cells(session: Owner, run: Run) -> list[str]:
    took = f"{run.ended_at - run.started_at:.1f} s" if run.started_at and run.ended_at else ""
    facts = [run.id, run.status, str(run.attempt), moment(run.created_at), took, run.error or ""]
    return [session.user or "", session.session or "", *facts]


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
