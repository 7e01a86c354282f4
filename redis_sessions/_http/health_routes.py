"""`/ready`. ADK's own `/health` says only that the process serves."""

import asyncio

from fastapi import FastAPI

from .._common.errors import StoreUnavailableError
from .replica import Replica

_READY_SECONDS = 2.0


def add_health_routes(app: FastAPI, replica: Replica) -> None:
    @app.get("/ready")
    async def ready() -> dict[str, str]:
        """200 if Redis answers and will take writes, otherwise 503."""
        try:
            async with replica.drain.limit(), asyncio.timeout(_READY_SECONDS):
                await replica.backend.client.refuse_eviction()
        except TimeoutError:
            raise StoreUnavailableError("Redis did not answer in time") from None
        return {"status": "ready"}
