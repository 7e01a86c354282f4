"""The callbacks around an agent: its own, and those of the app's plugins."""

from collections.abc import Sequence

from google.adk.agents import BaseAgent
from google.adk.agents.callback_context import CallbackContext
from google.adk.agents.invocation_context import InvocationContext
from google.adk.plugins import BasePlugin, PluginManager
from google.genai import types

AgentOnBranch = tuple[str, str | None]


class Callbacks:
    """Tells whether an agent has any. The `plugins` are the app's, without ours."""

    def __init__(self, plugins: Sequence[BasePlugin] = ()) -> None:
        self._has_before, self._has_after = (
            any(getattr(type(each), name) is not getattr(BasePlugin, name) for each in plugins)
            for name in ("before_agent_callback", "after_agent_callback")
        )

    def before(self, agent: BaseAgent | None) -> bool:
        return self._has_before or bool(agent and agent.before_agent_callback)

    def after(self, agent: BaseAgent) -> bool:
        return self._has_after or bool(agent.after_agent_callback)


class ResumedPlugins(PluginManager):
    """Keeps the app's plugins from deciding again what they decided in an earlier attempt."""

    def __init__(
        self,
        ours: list[BasePlugin],
        theirs: list[BasePlugin],
        past_callbacks: list[AgentOnBranch],
        *,
        has_begun: bool,
    ) -> None:
        super().__init__([*ours, *theirs])
        self._ours, self._past_callbacks = PluginManager(ours), past_callbacks
        self._has_begun = has_begun

    async def run_before_run_callback(
        self, *, invocation_context: InvocationContext
    ) -> types.Content | None:
        """They may have something to set up in this process."""
        answer = await super().run_before_run_callback(invocation_context=invocation_context)
        return None if self._has_begun else answer

    async def run_before_agent_callback(
        self, *, agent: BaseAgent, callback_context: CallbackContext
    ) -> types.Content | None:
        run = super().run_before_agent_callback
        if (entry := (agent.name, callback_context.branch)) in self._past_callbacks:
            self._past_callbacks.remove(entry)
            run = self._ours.run_before_agent_callback
        return await run(agent=agent, callback_context=callback_context)
