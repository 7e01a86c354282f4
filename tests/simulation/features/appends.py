"""Appends events and batches, and appends them again after a failure."""

import copy
import uuid
from collections import deque
from dataclasses import dataclass

from google.adk.errors import StaleSessionError
from google.adk.errors.session_not_found_error import SessionNotFoundError
from google.adk.events import Event, EventActions
from google.adk.sessions import Session
from google.genai import types

from redis_sessions import StateConflictError
from simulation.calls import CallFailed, require
from simulation.features.feature import Feature
from simulation.features.reads import Reads
from simulation.features.turns import Turns
from simulation.model import StoredEvent, peek
from simulation.policies import combined, draw_appended_key, edited, is_refused


@dataclass
class Batch:
    session: Session
    events: list
    drafts: list
    """The events as they were made."""
    base: dict
    """The state on which they were first offered."""
    notes: dict

    def is_in(self, store):
        stored = store.sessions.get((self.session.user_id, self.session.id))
        return bool(stored) and any(each.id == self.drafts[0].id for each in stored.events)

    def is_rejected_by(self, state):
        base, state = dict(self.base), dict(state)
        for draft in self.drafts:
            for key, ours in draft.delta.items():
                if is_refused(key, base.get(key), state.get(key), ours):
                    return True
                state[key], base[key] = combined(key, base.get(key), state.get(key), ours), ours
        return False

    def appended_to(self, store, ids, now_ms):
        base = dict(self.base)
        for draft in self.drafts:
            state = store.state(*ids)
            delta = {
                key: combined(key, base.get(key), state.get(key), ours)
                for key, ours in draft.delta.items()
            }
            lost = [
                key for key in delta if key.endswith("note") and state.get(key) != base.get(key)
            ]
            base |= draft.delta
            events = (*store.sessions[ids].events, draft._replace(delta=delta))
            store = store.renewed(ids, now_ms, events=events)
            store = store.written(ids, delta, overwritten=lost, event_id=draft.id)
        return store


class Appends(Feature):
    def __init__(self, world):
        super().__init__(world)
        self._failed = deque(maxlen=3)

    def operations(self):
        return {self.append: 20, self.append_again: 4}

    async def append(self, call):
        reads = self.world.features[Reads]
        if not reads.loaded:
            return await reads.get_session(call)
        reads.loaded.rotate(self.random.choice([0, 0, 1]))
        session = reads.loaded.pop()
        base, written, events = {}, {}, []
        for _ in range(self.random.choice([1, 1, 2, 3])):
            keys = [draw_appended_key(self.world) for _ in range(self.random.randint(0, 3))]
            for key in keys:
                seen = reads.notes[id(session)] if key.endswith("note") else session.state
                base.setdefault(key, copy.deepcopy(seen.get(key)))
            delta = {key: edited(self.world, key, (base | written)[key]) for key in keys}
            written |= delta
            events.append(self._event(call, delta))
        drafts = copy.deepcopy([*map(StoredEvent.of, events)])
        await self._offer(call, Batch(session, events, drafts, base, reads.notes[id(session)]))

    async def append_again(self, call):
        """With the same Session, or with one that was loaded since."""
        if not self._failed:
            return await self.append(call)
        batch, loaded = self._failed.pop(), self.world.features[Reads].loaded
        born = batch.session.state["born"]
        index = next((i for i, each in enumerate(loaded) if each.state["born"] == born), None)
        if index is not None and self.random.random() < 0.6:
            batch.session = loaded[index]
            batch.notes = self.world.features[Reads].notes[id(batch.session)]
            del loaded[index]
        await self._offer(call, batch, "again ")

    async def _offer(self, call, batch, remark=""):
        world, session, turns = self.world, batch.session, self.world.features[Turns]
        call.user, call.session_id = session.user_id, session.id
        revision = session.state["born"], session.events[-1].id if session.events else None

        def is_current(store):
            return call.ids in store.sessions and store.sessions[call.ids].revision == revision

        def is_rejected(store):
            return batch.is_rejected_by(store.state(*call.ids))

        def was_overtaken():
            overtaken = call.ever(lambda store: not is_current(store) and not batch.is_in(store))
            return overtaken or turns.may_have_been_taken_over(call.ids)

        def effects(store, request):
            if batch.is_in(store):
                yield store
            elif is_current(store) and not is_rejected(store):
                yield batch.appended_to(store, call.ids, world.server.now_ms)

        if len(batch.events) == 1:
            name, appending = "append_event", call.service.append_event(session, batch.events[0])
        else:
            name, appending = "append_events", call.service.append_events(session, batch.events)
        deltas = {each.id: each.delta for each in batch.drafts}
        call.announce(name, f"{remark}after {revision[1] or revision[0]} {deltas}")
        refusals = {
            StateConflictError: lambda: call.ever(is_rejected),
            StaleSessionError: was_overtaken,
            SessionNotFoundError: call.session_was_missing,
        }
        before = peek(session.state), len(session.events), batch.drafts
        try:
            await turns.write(call, appending, effects, refusals)
        except CallFailed as failure:
            if isinstance(failure.__cause__, StateConflictError):
                world.tally[f"conflicts: {failure.__cause__.keys[0].rpartition(':')[2]}"] += 1
            after = peek(session.state), len(session.events), [*map(StoredEvent.of, batch.events)]
            require(after == before, f"{call} failed, but changed its Session or Event")
            self._failed.append(batch)
        else:
            if not remark:
                require(session.events[before[1] :] == batch.events, f"{call} left its Session old")
            appended = session.events[before[1] :]
            notes = {key: value for e in appended for key, value in e.actions.state_delta.items()}
            if peek(session.state) != before[0] | notes:
                world.tally["appends: refreshed the Session"] += 1
                self._check_refresh(call, session, before[0] | notes)
            world.features[Reads].keep(session, batch.notes | notes)

    def _check_refresh(self, call, session, unrefreshed):
        state = peek(session.state)
        for key in sorted(state.keys() | unrefreshed.keys()):
            if state.get(key) != unrefreshed.get(key):
                call.require_stored(
                    state.get(key), lambda store, k=key: store.state(*call.ids).get(k)
                )

    def _event(self, call, delta):
        return Event(
            id=f"e{self.world.unique()[1:-1]}",
            author="tool",
            custom_metadata={"unique": uuid.uuid4().hex},  # or an earlier world has its equal
            timestamp=call.number + self.random.randint(0, 20),  # not always in order
            content=types.Content(parts=[types.Part(text=self.world.unique())]),
            actions=EventActions(state_delta=delta),
        )
