"""Agents that do what is left of another's work. They run once, under that one's name."""

import contextlib
import functools
from collections.abc import AsyncGenerator, Callable
from typing import Any, TypeVar

from google.adk.agents import BaseAgent
from google.adk.agents.invocation_context import InvocationContext
from google.adk.events import Event, EventActions

A = TypeVar("A", bound=BaseAgent)


class Ending(BaseAgent):
    """Waits for the last agent that the original had begun, and then ends as the original would."""

    last: BaseAgent | None = None
    """Not among the sub-agents, which ADK would give a new parent to transfer to."""
    is_paused: bool = False

    @classmethod
    def of(cls, original: BaseAgent, last: BaseAgent | None, *, is_paused: bool) -> "Ending":
        callbacks = original.after_agent_callback
        own = cls(
            name=original.name, after_agent_callback=callbacks, last=last, is_paused=is_paused
        )
        own.parent_agent = original.parent_agent
        return own

    async def _run_async_impl(self, ctx: InvocationContext) -> AsyncGenerator[Event]:
        is_paused = self.is_paused
        if self.last:
            async with contextlib.aclosing(self.last.run_async(ctx)) as events:
                async for event in events:
                    yield event
                    is_paused |= ctx.should_pause_invocation(event)
        if ctx.is_resumable and not is_paused:
            ctx.set_agent_state(self.name, end_of_agent=True)
            yield Event(
                invocation_id=ctx.invocation_id,
                author=self.name,
                branch=ctx.branch,
                actions=EventActions(end_of_agent=True),
            )


class Placeholder(BaseAgent):
    """Runs the agent that `choose` gives, if any. It has no callbacks, and no plugin sees it."""

    choose: Callable[[InvocationContext], BaseAgent | None] = lambda ctx: None

    async def run_async(self, parent_context: InvocationContext) -> AsyncGenerator[Event]:
        if agent := self.choose(parent_context):
            async with contextlib.aclosing(agent.run_async(parent_context)) as events:
                async for event in events:
                    yield event


def past_its_callbacks(agent: A, **changes: Any) -> A:
    """A copy whose first entry skips the `before_agent_callback`. A transfer may enter it again."""
    callbacks = [*map(_skipping_first_call, agent.canonical_before_agent_callbacks)]
    return agent.model_copy(update={"before_agent_callback": callbacks, **changes})


def _skipping_first_call(callback: Callable[..., Any]) -> Callable[..., Any]:
    is_first = True

    @functools.wraps(callback)
    def call(*args: Any, **options: Any) -> Any:
        nonlocal is_first
        was_first, is_first = is_first, False
        return None if was_first else callback(*args, **options)

    return call
