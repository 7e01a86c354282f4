"""How a tool or a callback finds the service that its turn runs on."""

from google.adk.agents.context import Context
from google.adk.agents.invocation_context import InvocationContext

from .. import _adk
from .._common.errors import RedisSessionsError
from .service import RedisSessionService


def service_of(context: Context | InvocationContext) -> RedisSessionService:
    """The service of the Runner or the server that runs this tool, callback or custom agent.

    Raises:
        RedisSessionsError: The turn runs on another session service, as an evaluation does.
    """
    if not isinstance(context, Context | InvocationContext):
        raise TypeError(
            "service_of takes the context of a tool, a callback or a custom agent, "
            f"not {type(context).__name__}"
        )
    service = _adk.outermost_invocation(context).session_service
    if not isinstance(service, RedisSessionService):
        raise RedisSessionsError(
            f"This turn runs on {type(service).__name__}, and not on a RedisSessionService. "
            "Give the Runner one; in a test, embedded://NAME will do. "
            "An evaluation always runs in memory."
        )
    return service
