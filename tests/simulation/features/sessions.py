"""Creates sessions and sets their lifetimes."""

import math

from google.adk.errors.already_exists_error import AlreadyExistsError
from google.adk.errors.session_not_found_error import SessionNotFoundError

from simulation.calls import require
from simulation.features.feature import Feature
from simulation.features.reads import Reads, check_shared_state
from simulation.features.turns import Turns
from simulation.model import StoredSession, part
from simulation.policies import draw_key, edited


class Sessions(Feature):
    def operations(self):
        return {self.create: 6, self.set_ttl: 1, self.ping: 0.2, self.close: 0.2}

    async def create(self, call):
        world = self.world
        call.user, call.session_id = map(self.random.choice, (world.users, world.session_ids))
        key = draw_key(world)
        state = {"born": world.unique(), key: edited(world, key, None)}
        only_if_absent = ":" in key and not key.endswith(("note", "tally", "cart"))

        def effects(store, request):
            if call.ids not in store.sessions:
                empty = store.with_session(call.ids, StoredSession({}))
                if not (only_if_absent and key in store.state(call.user)):
                    yield empty.written(call.ids, state, creates=True)
                if only_if_absent and call.ever(lambda then: key in then.state(call.user)):
                    yield empty.written(call.ids, part(state, "session"), creates=True)

        call.announce("create_session", state)
        session = await world.features[Turns].write(
            call,
            call.service.create_session(**call.address, state=state),
            effects,
            {AlreadyExistsError: lambda: call.ever(lambda store: call.ids in store.sessions)},
        )
        own = part(session.state, "session")
        require(own == part(state, "session"), f"{call} returned the state {own}")
        check_shared_state(call, session, call.moments())
        world.features[Reads].keep(session)

    async def set_ttl(self, call):
        call.user, call.session_id = self.world.draw_ids()
        # No two calls give the same lifetime, so the expiry shows which of them landed.
        seconds = self.random.choice([2, 30]) + call.number / 1024
        ttl = self.random.choice([seconds, seconds, None, "default"])
        ttl_ms = math.ceil(seconds * 1000) if ttl == seconds else None

        def effects(store, request):
            if call.ids in store.sessions:
                yield store.renewed(call.ids, self.world.server.now_ms, ttl=ttl_ms)

        call.announce("set_ttl", ttl)
        await call.write(
            call.service.set_ttl(**call.address, ttl=ttl),
            effects,
            {SessionNotFoundError: call.session_was_missing},
        )

    async def ping(self, call):
        call.announce("ping")
        require(await call.make(call.service.ping()), f"{call} returned False")

    async def close(self, call):
        call.announce("close")
        await call.make(call.service.close())
