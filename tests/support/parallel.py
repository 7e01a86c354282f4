"""Runs an agent whose calls or branches share one Session."""

from google.adk.agents import LlmAgent
from google.adk.runners import Runner
from google.adk.workflow import Workflow

from support.agents import Replies, call, say
from support.helpers import APP, SESSION


def calling(*steps, name="a", **fields):
    """Each step is a list of parallel calls, each a tool and its arguments."""
    replies = [[call(tool, **args) for tool, args in step] for step in steps]
    tools = list({tool: None for step in steps for tool, _ in step})
    return LlmAgent(name=name, model=Replies(replies=replies), tools=tools, **fields)


async def outcome(store, agent, state=None, run_config=None, **options):
    """The stored state, which the events that the caller got must add up to."""
    service = store.service(**options)
    await service.create_session(**SESSION, state=state)
    root = {"node" if isinstance(agent, Workflow) else "agent": agent}
    await say(Runner(**APP, **root, session_service=service), "go", run_config=run_config)
    session = await store.service().get_session(**SESSION)
    replayed = dict(state or {})
    for each in session.events:
        replayed |= each.actions.state_delta
    assert replayed == session.state
    return session.state
