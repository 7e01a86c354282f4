"""The database of `--task-store-uri`: a copy of each task, and the tasks from ADK's own server."""

import logging

from a2a.server.context import ServerCallContext
from a2a.server.routes.common import StarletteUser
from a2a.server.tasks import TaskStore
from a2a.types import ListTasksRequest, Task
from starlette.authentication import SimpleUser

from ..._store.keys import Owner
from .translation import ANONYMOUS

logger = logging.getLogger("redis_sessions")


class Copies:
    """Its rows have the owners that the SDK gives them: the user, or nobody without a login."""

    def __init__(self, store: TaskStore) -> None:
        self._store = store

    async def get(self, task_id: str, app: str, user: str) -> Task | None:
        found = await self._store.get(task_id, _context_of(user))
        return found if found and _names(found, "adk_app_name", app) else None

    async def save(self, task: Task, user: str) -> None:
        """Redis has the task, so the next request for it makes up for a failure."""
        try:
            await self._store.save(task, _context_of(user))
        except Exception as error:
            kind = type(error).__name__  # its text would quote the row
            logger.warning("The A2A task %s was not copied to the task store: %s", task.id, kind)

    async def delete(self, task_id: str, user: str) -> None:
        await self._store.delete(task_id, _context_of(user))

    async def erase(self, owner: Owner) -> None:
        """The tasks of a user, or of a session."""
        user, ids = owner.user or "", list[str]()
        only_context = user.removeprefix(ANONYMOUS) if user.startswith(ANONYMOUS) else None
        wanted = ListTasksRequest(context_id=owner.session or only_context)
        while True:
            page = await self._store.list(wanted, _context_of(user))
            ids += [
                each.id
                for each in page.tasks
                if _names(each, "adk_app_name", owner.app) and _names(each, "adk_user_id", user)
            ]
            if not page.next_page_token:
                break
            wanted.page_token = page.next_page_token
        for task_id in ids:
            await self.delete(task_id, user)

    async def close(self) -> None:
        if engine := getattr(self._store, "engine", None):
            await engine.dispose()


def _context_of(user: str) -> ServerCallContext:
    if not user or user.startswith(ANONYMOUS):
        return ServerCallContext()
    return ServerCallContext(user=StarletteUser(SimpleUser(user)))


def _names(task: Task, key: str, value: str) -> bool:
    """A task that failed before it began has no metadata."""
    return key not in task.metadata or task.metadata[key] == value
