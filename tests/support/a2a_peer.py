"""The A2A SDK's own client, by default for the gated agent."""

import uuid

from a2a.client import A2ACardResolver, ClientConfig, ClientFactory
from a2a.types import GetTaskRequest, Message, Part, Role, SendMessageRequest, TaskState
from google.protobuf.json_format import MessageToDict, ParseDict

CONTEXT = {"user_id": "A2A_USER_c1", "session_id": "c1"}


async def card_of(http, app):
    url = str(http.base_url.join(f"/a2a/{app}"))
    card = await A2ACardResolver(http, url).get_agent_card()
    card.supported_interfaces[0].url = url  # the card cannot know a test's port
    return card


async def connect(http, app="gated", streaming=False, **config):
    config = ClientConfig(httpx_client=http, streaming=streaming, **config)
    return ClientFactory(config).create(await card_of(http, app))


def request(content, **ids):
    """`content` is a text or a part."""
    part = content if isinstance(content, Part) else Part(text=str(content))
    ids = {"message_id": str(uuid.uuid4()), "context_id": CONTEXT["session_id"]} | ids
    return SendMessageRequest(message=Message(role=Role.ROLE_USER, parts=[part], **ids))


async def send(http, content, app="gated", polling=False, **ids):
    """Gives the task. With `polling`, before it has ended."""
    client = await connect(http, app, polling=polling)
    (reply,) = [each async for each in client.send_message(request(content, **ids))]
    return reply.task


async def get_task(http, task, app="gated"):
    return await (await connect(http, app)).get_task(GetTaskRequest(id=task.id))


def state_of(task):
    return TaskState.Name(task.status.state).removeprefix("TASK_STATE_").lower()


def calls_in(task):
    """Those that it waits for."""
    return [MessageToDict(part.data) for part in task.status.message.parts if part.HasField("data")]


def answer_to(call, **response):
    data = {"id": call["id"], "name": call["name"], "response": response}
    return ParseDict({"data": data, "metadata": {"adk_type": "function_response"}}, Part())
