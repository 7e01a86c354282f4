"""What the artifact, memory and credential services share with a session service."""

from typing import Any, Self

from .service import RedisSessionService


class StoreService:
    """A service on the connections and options of a session service: the given one, or its own."""

    def __init__(self, uri: RedisSessionService | str | None, options: dict[str, Any]) -> None:
        self._is_borrowing = isinstance(uri, RedisSessionService)
        if not isinstance(uri, RedisSessionService):
            uri = RedisSessionService(uri, **options)
        elif options:
            raise TypeError(f"Give {', '.join(options)} to the session service, or use a URL")
        self._sessions = uri
        self._backend = uri._backend
        self._span_attributes = self._backend.client.endpoint.span_attributes()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} on {self._backend.client.endpoint}>"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Closes its own connections, and leaves those of a session service open."""
        if not self._is_borrowing:
            await self._backend.close()
