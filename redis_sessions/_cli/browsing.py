"""`ls` and `show`."""

from collections.abc import AsyncIterator, Iterator
from typing import Any

import click
from google.adk.sessions import Session

from .._archive.archive import Archive
from .._archive.copies import copies_of
from .._backend import Backend
from .._codec.events import Document
from .._common.errors import not_found
from .._common.limits import MAX_PAGE
from .._sessions.documents import DocumentReader
from .._sessions.listing import Listing
from .._state.operations import State
from .._state.records import scope_of
from .._store import scan
from .._store.keys import Owner
from .._transfer.model import delta_of
from .artifacts_and_memory import artifacts_seen_by, count_artifacts, latest_memories
from .display import as_label, as_text, masked, moment, print_json, print_table, say, warn
from .shell import json_option, on_store

_MEMORIES_SHOWN = 10


@click.command()
@click.argument("app", required=False)
@click.argument("user", required=False)
@click.option("--limit", type=click.IntRange(1), default=50, show_default=True, metavar="N")
@json_option
@on_store
async def ls(
    backend: Backend, app: str | None, user: str | None, limit: int, as_json: bool
) -> None:
    """List apps, or the newest sessions of an app or a user."""
    rows: list[dict[str, Any]]
    listing = Listing(backend, State(backend))
    if app is None:
        rows = [
            {"app_name": name, "sessions": await listing.count(backend.owner(name))}
            for name in await scan.apps(backend.client, backend.keys)
        ]
        header, cells = ["App", "Sessions"], [[r["app_name"], f"{r['sessions']:,}"] for r in rows]
    else:
        rows = [
            each.model_dump(include={"app_name", "user_id", "id", "last_update_time"})
            async for each in _newest(listing, backend.owner(app, user), limit)
        ]
        header = ["User", "Session", "Updated"]
        cells = [[r["user_id"], r["id"], moment(r["last_update_time"])] for r in rows]
        copies = await copies_of(backend, [backend.owner(app, r["user_id"], r["id"]) for r in rows])
        for row, line, copy in zip(rows, cells, copies, strict=True):
            row["archived"] = bool(copy)
            line += ["archived"] if copy else []
        header += ["Events"] if any(copies) else []
    if as_json:
        print_json(rows)
    elif rows:
        print_table(header, cells)
    else:
        what = "apps" if app is None else "sessions"
        say(f"No {what} under the prefix {backend.options.prefix!r}.", stderr=True)


async def _newest(listing: Listing, owner: Owner, limit: int) -> AsyncIterator[Session]:
    left, cursor = limit, None
    while left:
        page = await listing.page(owner, min(left, MAX_PAGE), cursor)
        for session in page.items:
            yield session
        left, cursor = left - len(page.items), page.next_cursor
        if cursor is None:
            return
    warn(f"These are the newest {limit:,}; raise --limit for more.")


@click.command()
@click.argument("app")
@click.argument("user", required=False)
@click.argument("session", required=False)
@click.option(
    "--last", type=click.IntRange(0), metavar="N", help="Only the last N events or memories."
)
@json_option
@on_store
async def show(
    backend: Backend,
    app: str,
    user: str | None,
    session: str | None,
    last: int | None,
    as_json: bool,
) -> None:
    """Show a session's transcript, state and artifacts, or what a user or an app has."""
    owner = backend.owner(app, user, session)
    store = State(backend)
    shown: dict[str, Any] = {"app_name": app, "user_id": user, "id": owner.session}
    if session is None:
        scopes = ["app"] if user is None else ["user", "app"]
        stored = await store.read(backend.owner(app)) | await store.read(owner)
    else:
        scopes = ["session", "user", "app"]
        reader = DocumentReader(backend, store, Archive(backend))
        if found := await reader.documents(owner, recent=last):
            snapshot, events = found
            stored = store.records.decode(owner, snapshot.records)
            shown |= {"last_update_time": snapshot.time, "events": masked(events)}
            shown["archived"] = any(await copies_of(backend, [owner]))
        elif await count_artifacts(backend, owner):
            warn("Only this session's artifacts are in the store.")
            scopes, stored = [], {}
        else:
            raise not_found(owner.session)
    state = masked({key: stored[key].value for key in sorted(stored)})
    shown["state"] = {
        scope: {key: value for key, value in state.items() if scope_of(key) == scope}
        for scope in scopes
    }
    if user is not None and (artifacts := await artifacts_seen_by(backend, owner)):
        shown["artifacts"] = artifacts
    if user is not None and session is None:
        memory = await latest_memories(backend, owner, _MEMORIES_SHOWN if last is None else last)
        shown |= {"memory": memory} if memory["count"] else {}
    if as_json:
        return print_json(shown)

    if shown.get("archived"):
        say(("Archived: its events are in SQL.", "dim"))
    for event in shown.get("events", ()):
        print_event(event)
    for scope, values in shown["state"].items():
        say((f"{scope.title()} state", "bold"), ("" if values else " (empty)", "dim"))
        for key, value in values.items():
            say("  ", (key, "green"), " = ", as_text(value))
    if "artifacts" in shown:
        _print_artifacts(shown["artifacts"])
    if "memory" in shown:
        _print_memory(**shown["memory"])


def _print_artifacts(files: list[dict[str, Any]]) -> None:
    say(("Artifacts", "bold"))
    for file in files:
        facts = f"version {file['version']}", file["mime_type"], moment(file["create_time"])
        say("  ", (file["filename"], "green"), " ", (", ".join(filter(None, facts)), "dim"))


def _print_memory(count: int, entries: list[Document]) -> None:
    say(("Memory", "bold"), (f" (the last {len(entries):,} of {count:,})", "dim"))
    for entry in entries:
        author = f" {as_label(entry['author'])}" if entry.get("author") else ""
        say("  ", (as_label(entry.get("id")), "dim"), (author, "cyan"))
        for line, style in _describe(entry):
            say("    ", (line, style))


def print_event(event: Document) -> None:
    author = as_label(event.get("author", ""))
    say((moment(event["timestamp"]), "dim"), " ", (author, "bold cyan"))
    for line, style in _describe(event):
        say("  ", (line, style))


def _describe(event: Document) -> Iterator[tuple[str, str]]:
    """A field may have any shape: pydantic does not check what is assigned to an Event."""
    match event.get("content", {}):
        case {"parts": list(parts)}:
            for part in parts:
                yield from _describe_part(part)
        case {"parts": other} | other if not isinstance(other, dict):
            yield as_text(other), "dim"
    if isinstance(actions := event.get("actions"), dict):
        for key, value in delta_of(event).items():
            yield f"sets {key} = {as_text(value)}", "green"
        if others := [name for name in actions if name != "state_delta"]:
            yield f"({', '.join(others)})", "dim"
    if error := event.get("error_message") or event.get("error_code"):
        yield f"error: {as_label(error)}", "red"


def _describe_part(part: Any) -> Iterator[tuple[str, str]]:
    match part:
        case {"text": text}:
            style = "dim italic" if part.get("thought") else ""
            yield from ((line, style) for line in as_label(text).split("\n"))
        case {"function_call": dict(call)}:
            yield f"calls {as_label(call.get('name'))} {as_text(call.get('args', {}))}", "yellow"
        case {"function_response": dict(result)}:
            name = as_label(result.get("name"))
            yield f"{name} gives {as_text(result.get('response'))}", "yellow"
        case {"inline_data": {"data": bytes(data)} as blob}:
            yield f"({as_label(blob.get('mime_type'))}, {len(data):,} bytes)", "dim"
        case dict():
            yield f"({', '.join(part)})", "dim"
        case _:
            yield as_text(part), "dim"
