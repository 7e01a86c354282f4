"""What must be stored, in plain Python. A write makes a new Store and leaves the old one intact."""

import copy
from dataclasses import dataclass, field, replace
from typing import NamedTuple

APP = "cafe"
USERS = ("ada", "bob")
SESSION_IDS = ("phone", "laptop")
PREFIXES = {"session": "", "user": "user:", "app": "app:"}


def scope_of(key):
    return key.partition(":")[0] if ":" in key else "session"


def part(state, scope):
    return {key: value for key, value in peek(state).items() if scope_of(key) == scope}


def peek(state):
    """A copy that a Session does not count as a read."""
    return copy.deepcopy(dict(dict.items(state)))


class StoredEvent(NamedTuple):
    id: str
    text: str
    timestamp: float
    delta: dict

    @classmethod
    def of(cls, event):
        text = event.content.parts[0].text
        return cls(event.id, text, event.timestamp, event.actions.state_delta)


@dataclass(frozen=True)
class StoredSession:
    state: dict
    """Its key "born" tells it from other sessions that had the same id."""
    events: tuple = ()
    expires: int | None = None
    ttl: int | None = field(default=None, compare=False)

    @property
    def revision(self):
        return self.state["born"], self.events[-1].id if self.events else None


class Change(NamedTuple):
    """What a subscriber must be told."""

    kind: str
    scope: str
    user_id: str | None
    session_id: str | None
    event_id: str | None
    delta: dict
    removed: list
    overwritten: list


@dataclass(frozen=True)
class Store:
    app: dict = field(default_factory=dict)
    users: dict = field(default_factory=lambda: {user: {} for user in USERS})
    sessions: dict = field(default_factory=dict)
    """By (user id, session id)."""
    files: dict = field(default_factory=dict)
    """The text of each version, by (user id, session id or None, name)."""
    memories: dict = field(default_factory=lambda: {user: {} for user in USERS})
    """Each user's texts, by memory id."""
    forgotten: frozenset = field(default=frozenset(), compare=False)
    """The (user id, memory id) of each deleted memory."""
    changes: tuple = field(default=(), compare=False)
    """Every change so far, in the order of commits."""

    def state(self, user=None, session_id=None):
        session = self.sessions.get((user, session_id))
        return self.app | self.users.get(user, {}) | (session.state if session else {})

    def with_session(self, ids, session):
        sessions = {key: each for key, each in (self.sessions | {ids: session}).items() if each}
        return replace(self, sessions=sessions)

    def with_user_state(self, user, state):
        return replace(self, users=self.users | {user: state})

    def with_file(self, file, versions):
        return replace(self, files={k: v for k, v in (self.files | {file: versions}).items() if v})

    def without_files(self, *owners):
        return replace(self, files={k: v for k, v in self.files.items() if k[:2] not in owners})

    def with_memories(self, user, memories):
        return replace(self, memories=self.memories | {user: memories})

    def without_user_data(self, user):
        store = self.with_user_state(user, {}).without_files((user, None)).with_memories(user, {})
        return replace(store, forgotten=frozenset(k for k in self.forgotten if k[0] != user))

    def renewed(self, ids, now_ms, **fields):
        """After a write to the session, which restarts its lifetime."""
        session = replace(self.sessions[ids], **fields)
        expires = session.ttl and now_ms + session.ttl
        return self.with_session(ids, replace(session, expires=expires))

    def expired(self, now_ms):
        left = {ids: s for ids, s in self.sessions.items() if not s.expires or s.expires >= now_ms}
        return replace(self, sessions=left).without_files(*self.sessions.keys() - left.keys())

    def announced(self, kind, scope, ids, event_id=None, delta=(), removed=(), overwritten=()):
        ids = (None, None) if scope == "app" else ids
        details = event_id, dict(delta), sorted(removed), sorted(overwritten)
        return replace(self, changes=(*self.changes, Change(kind, scope, *ids, *details)))

    def written(self, ids, delta, *, removed=(), overwritten=(), event_id=None, creates=False):
        store = self
        # A write's changes are recorded in the order in which it first names their scopes.
        for scope in dict.fromkeys(["session"] * creates + [*map(scope_of, [*delta, *removed])]):
            own, gone = part(delta, scope), part(dict.fromkeys(removed), scope)
            state = part(store.state(*ids), scope) | own
            state = {key: value for key, value in state.items() if key not in gone}
            if scope == "app":
                store = replace(store, app=state)
            elif scope == "user":
                store = store.with_user_state(ids[0], state)
            else:
                store = store.with_session(ids, replace(store.sessions[ids], state=state))
            kind = "session_created" if creates and scope == "session" else "updated"
            lost = [key for key in overwritten if key in own]
            store = store.announced(kind, scope, ids, event_id, own, gone, lost)
        return store

    def differences(self, other):
        def flat(store):
            found = store.app | {f"the file {file}": texts for file, texts in store.files.items()}
            found |= {f"the memory of {user}": texts for user, texts in store.memories.items()}
            for user, state in store.users.items():
                found |= {f"{user} {key}": value for key, value in state.items()}
            for ids, session in store.sessions.items():
                details = {each.id: each.delta for each in session.events}
                details |= {"events": [*details], "expires": session.expires, **session.state}
                found |= {f"{'/'.join(ids)} {key}": value for key, value in details.items()}
            return found

        ours, theirs = flat(self), flat(other)
        return "; ".join(
            f"{key} is {theirs.get(key)}, not {ours.get(key)}"
            for key in ours | theirs
            if ours.get(key) != theirs.get(key)
        )
