"""What we note in a request's ASGI scope."""

IS_OURS = "redis_sessions.is_ours"
"""Set once it has reached a route of ADK's or ours, and not one that the app's owner added."""
CALLER = "redis_sessions.caller"
"""Who has logged in to such a route."""
RUN_ID = "redis_sessions.run_id"
"""The run that it started."""
