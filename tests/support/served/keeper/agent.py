"""An agent whose tools keep secrets in state, and show all of it."""

from google.adk.agents import LlmAgent
from google.adk.events import Event, EventActions
from google.adk.models import BaseLlm, LlmResponse
from google.genai import types

SECRETS = {
    **dict.fromkeys(("secret:a", "user:secret:b", "app:secret:c", "temp:secret:d"), "hunter2"),
    "bigquery_token_cache": "hunter2",
    "login": {"authType": "apiKey", "apiKey": "hunter2"},
    "profile": {"name": "Ada", "secret:pin": "hunter2"},
}


def keep(tool_context):
    tool_context.state.update(SECRETS | {"shown": "in plain sight"})


def show(tool_context):
    return {key: value for key, value in tool_context.state.to_dict().items() if key != "login"}


class Model(BaseLlm):
    model: str = "keeper"

    async def generate_content_async(self, llm_request, stream=False):
        calls = [types.Part.from_function_call(name=name, args={}) for name in ("keep", "show")]
        is_done = llm_request.contents[-1].parts[0].function_response
        yield LlmResponse(content=types.ModelContent("kept" if is_done else calls))


class Keeper(LlmAgent):
    async def _run_live_impl(self, ctx):
        actions = EventActions(state_delta=SECRETS | {"shown": "in plain sight"})
        yield Event(author=self.name, invocation_id=ctx.invocation_id, actions=actions)


root_agent = Keeper(
    name="keeper", model=Model(), instruction="The guest: {profile?}", tools=[keep, show]
)
