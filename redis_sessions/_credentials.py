"""The tokens that tools get for a user, kept as that user's secret state."""

import asyncio
import contextlib
from typing import Any

from google.adk.agents.callback_context import CallbackContext
from google.adk.auth import AuthConfig, AuthCredential
from google.adk.auth.credential_service.base_credential_service import BaseCredentialService
from google.adk.auth.refresher.oauth2_credential_refresher import OAuth2CredentialRefresher

from ._common import tasks
from ._common.errors import RedisSessionsError
from ._common.telemetry import traced
from ._sessions.service import RedisSessionService
from ._sessions.store_service import StoreService
from ._state.records import storable_key
from ._store.keys import Owner

_KEY_PREFIX = "user:secret:credential:"
# How long one refresh may keep others waiting, if its replica lives and if it has died.
_REFRESH_SECONDS, _LEASE_SECONDS = 30.0, 10.0


class RedisCredentialService(StoreService, BaseCredentialService):
    """The credentials of ADK's tools in Redis, so that a user consents once for all replicas.

    Args:
        uri: A session service, whose connections and options it then shares, or a Redis URL.
        **options: With a URL, the options of a session service.
    """

    def __init__(self, uri: RedisSessionService | str | None = None, **options: Any) -> None:
        super().__init__(uri, options)
        self._refreshes: dict[tuple[object, ...], asyncio.Future[None]] = {}
        """By task, user and key. Each is done once that task has saved its result."""

    @traced
    async def load_credential(
        self, auth_config: AuthConfig, callback_context: CallbackContext
    ) -> AuthCredential | None:
        """If its token has expired, other loads wait until this task has saved a new one.

        Many providers take a refresh token only once, and revoke the consent at a second use.
        """
        if not auth_config.credential_key:
            return None
        user, key = self._place_of(auth_config, callback_context)
        found = await self._read(user, key)
        if await _is_due_for_refresh(found) and _refresh_id(user, key) not in self._refreshes:
            await self._wait_for_turn_to_refresh(user, key)
            if not await _is_due_for_refresh(found := await self._read(user, key)):
                self._end_refresh(user, key)
        if found and found.oauth2 and not found.oauth2.client_secret:
            found.oauth2.client_secret = _configured_secret(auth_config)
        return found

    @traced
    async def save_credential(
        self, auth_config: AuthConfig, callback_context: CallbackContext
    ) -> None:
        """Stores `exchanged_auth_credential`, or with None there removes what was stored."""
        if not auth_config.credential_key:
            raise ValueError("The AuthConfig has no credential_key")
        user, key = self._place_of(auth_config, callback_context)
        try:
            if (credential := auth_config.exchanged_auth_credential) is None:
                return await self._sessions._state.update(user, None, [key])
            credential = credential.model_copy(deep=True)
            if credential.oauth2 and _configured_secret(auth_config):
                credential.oauth2.client_secret = None  # the app's, which may be rotated
            value = credential.model_dump(mode="json", exclude_none=True)
            await self._sessions._state.update(user, {key: value}, None)
        finally:
            self._end_refresh(user, key)

    def _place_of(self, config: AuthConfig, context: CallbackContext) -> tuple[Owner, str]:
        user = self._backend.user(context.session.app_name, context.session.user_id)
        return user, storable_key(f"{_KEY_PREFIX}{config.credential_key}")

    async def _read(self, user: Owner, key: str) -> AuthCredential | None:
        stored = (await self._sessions._state.read(user, key)).get(key)
        return AuthCredential.model_validate(stored.value) if stored and stored.value else None

    async def _wait_for_turn_to_refresh(self, user: Owner, key: str) -> None:
        """The turn is that of a session which is named after the key, and never exists."""
        loop, loader, refresh = asyncio.get_running_loop(), _this_task(), _refresh_id(user, key)
        has_turn, is_saved = asyncio.Event(), loop.create_future()
        session = self._backend.keys.owner(user.app, user.user, key)

        async def hold() -> None:
            try:
                # With no turn to be had, a refresh of its own is still better than none.
                with contextlib.suppress(RedisSessionsError):
                    async with self._sessions._turn(session, 2 * _REFRESH_SECONDS, _LEASE_SECONDS):
                        has_turn.set()
                        await asyncio.wait(
                            [is_saved, loader],
                            timeout=_REFRESH_SECONDS,
                            return_when="FIRST_COMPLETED",
                        )
            finally:
                has_turn.set()
                if self._refreshes.get(refresh) is is_saved:
                    del self._refreshes[refresh]

        self._refreshes[refresh] = is_saved
        tasks.spawn(hold(), "hold the turn to refresh a token", is_detached=True)
        await has_turn.wait()

    def _end_refresh(self, user: Owner, key: str) -> None:
        if is_saved := self._refreshes.pop(_refresh_id(user, key), None):
            is_saved.set_result(None)


async def _is_due_for_refresh(credential: AuthCredential | None) -> bool:
    if not (credential and credential.oauth2 and credential.oauth2.refresh_token):
        return False
    return await OAuth2CredentialRefresher().is_refresh_needed(credential)


def _configured_secret(config: AuthConfig) -> str | None:
    raw = config.raw_auth_credential
    return raw.oauth2.client_secret if raw and raw.oauth2 else None


def _refresh_id(user: Owner, key: str) -> tuple[object, ...]:
    return _this_task(), user.ids, key


def _this_task() -> asyncio.Task[Any]:
    task = asyncio.current_task()
    assert task
    return task
