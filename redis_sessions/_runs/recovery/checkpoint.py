"""Where a run is in its tree of agents, which its events alone do not show."""

from collections.abc import Iterator, Sequence
from typing import Literal

from google.adk.agents import BaseAgent, LlmAgent, LoopAgent, ParallelAgent, SequentialAgent
from google.adk.events import Event
from pydantic import BaseModel

from ... import _adk
from ..._sessions.open_calls import is_on
from . import steps
from .callbacks import Callbacks

_COMPOSITES = SequentialAgent, LoopAgent, ParallelAgent


class Activation(BaseModel):
    """One entry into an agent."""

    name: str
    branch: str | None = None
    entered_at: int
    """How many events the session had then."""
    stage: Literal["before", "working", "after"] = "before"
    """Before and after its work, an agent runs its callbacks. Nothing says when those return."""
    worked_until: int = 0
    loops: int = 0
    """The rounds that a LoopAgent has completed."""
    children: list["Activation"] = []
    """The sub-agent that it is in, one for each branch, or the agent that it has transferred to."""

    def walk(self) -> Iterator["Activation"]:
        yield self
        for child in self.children:
            yield from child.walk()


class Checkpoint(BaseModel):
    """Stored with the run before it does anything that its last checkpoint would not explain."""

    top: Activation | None = None
    temp_keys: set[str] = set()
    """A digest of the name of each that an agent has set. No other replica has their values."""


class Position:
    """Keeps a checkpoint up to date. Each method returns whether it must now be stored.

    It follows ADK's own kinds of agent. What a custom agent, a graph or a call to a sub-agent runs
    is left out. An LlmAgent with no callbacks that does all the work needs no checkpoint.
    """

    def __init__(
        self,
        root: object,
        callbacks: Callbacks,
        checkpoint: Checkpoint | None = None,
        reentered: Sequence[Activation] = (),
    ) -> None:
        """A resumed run enters each of the `reentered` again, on its way to where it was."""
        self.checkpoint = checkpoint or Checkpoint()
        self._callbacks = callbacks
        self._root = root if isinstance(root, BaseAgent) else None
        self._reentered = [(each.name, each.branch) for each in reentered]
        self._ending_again = {(e.name, e.branch) for e in reentered if e.stage == "after"}

    def enter(
        self, agent: BaseAgent, branch: str | None, events: Sequence[Event], count: int, loops: int
    ) -> bool:
        if (agent.name, branch) in self._reentered:
            self._reentered.remove((agent.name, branch))
            return False
        if not self._root or is_delegated(agent):
            return False
        new = Activation(name=agent.name, branch=branch, entered_at=count, loops=loops)
        top = self.checkpoint.top
        if top is None:
            self.checkpoint.top = new
            return _adk.stock_class_of(agent) is not LlmAgent or self._callbacks.before(agent)
        source = self._source_of_transfer(agent, branch, events)
        # Under an LlmAgent root, ADK drops the agent that transfers, and it enters a caller anew
        # after each task. Further down, the target runs inside its source.
        is_again = not source and (top.name, top.branch) == (agent.name, branch)
        if is_again or (source is top and isinstance(self._root, LlmAgent)):
            self.checkpoint.top = new
        elif source:
            source.children = [new]
        else:
            return self._enter_step(agent, new)
        return True

    def begin_work(self, name: str, branch: str | None) -> bool:
        own = self._unfinished(name, branch)
        if not own or own.stage != "before":
            return False
        own.stage = "working"
        return self._callbacks.before(self._agent(name))

    def end_work(self, agent: BaseAgent, branch: str | None, count: int) -> bool:
        if (agent.name, branch) in self._ending_again:  # and not an outer entry into that agent
            self._ending_again.remove((agent.name, branch))
            return False
        if not (own := self._unfinished(agent.name, branch)):
            return False
        own.stage, own.worked_until, own.children = "after", count, []
        is_custom = not _adk.stock_class_of(self._agent(agent.name))
        return is_custom or self._callbacks.after(agent)

    def _enter_step(self, agent: BaseAgent, new: Activation) -> bool:
        parent = self._agent(agent.parent_agent.name) if agent.parent_agent else None
        kind = _adk.stock_class_of(parent)
        if not (parent and kind in _COMPOSITES):
            return False
        owners = [each for each in self._walk() if each.name == parent.name]
        if not owners or owners[-1].stage == "after":
            return False
        owner, order = owners[-1], [each.name for each in parent.sub_agents]
        if kind is LoopAgent and owner.children:
            owner.loops += order.index(new.name) <= order.index(owner.children[0].name)
        owner.children = [*(owner.children if kind is ParallelAgent else ()), new]
        owner.stage = "working"
        return True

    def _source_of_transfer(
        self, target: BaseAgent, branch: str | None, events: Sequence[Event]
    ) -> Activation | None:
        last = steps.last_step(each for each in reversed(events) if is_on(each, branch))
        if last and last.actions.transfer_to_agent == target.name:
            name = last.author
        else:  # ADK itself goes back down an old transfer, for the answer to a call
            name = target.parent_agent.name if target.parent_agent else ""
        source = self._unfinished(name, branch)
        is_llm = _adk.stock_class_of(self._agent(name)) is LlmAgent
        return source if source and is_llm and not source.children else None

    def _unfinished(self, name: str, branch: str | None) -> Activation | None:
        """The innermost, as transfers may lead back into an agent."""
        found = [e for e in self._walk() if (e.name, e.branch) == (name, branch)]
        return next((each for each in reversed(found) if each.stage != "after"), None)

    def _walk(self) -> Iterator[Activation]:
        return self.checkpoint.top.walk() if self.checkpoint.top else iter(())

    def _agent(self, name: str) -> BaseAgent | None:
        """The app's own, and not one of the copies that ADK and a resumed run make."""
        return self._root.find_agent(name) if self._root else None


def is_delegated(agent: BaseAgent, modes: Sequence[str] = ("single_turn", "task")) -> bool:
    """Whether it runs for a call: it, or an agent above it, has one of these modes."""
    parent = agent.parent_agent
    has_mode = getattr(agent, "mode", None) in modes
    return parent is not None and (
        (has_mode and isinstance(parent, LlmAgent)) or is_delegated(parent, modes)
    )
