"""AG-UI on any replica, with its own TypeScript client."""

import asyncio
import functools
import json
from pathlib import Path

import pytest
from support import login
from support.ag_ui_page import PATH, open_page, result_for
from support.desk import KEY, mortal
from support.helpers import eventually, texts
from support.serving import blocks_in, reaches, served

OPTIONS = {"ag_ui": True, "client_state": ["page", "notes"]}
THREAD = {"app_name": "desk", "user_id": "ada", "session_id": "s1"}
SESSION = "/apps/desk/users/ada/sessions/s1"
PAINT = {"name": "paint", "description": "Paints the page.", "parameters": {"type": "object"}}
SLOW_REPLY = [("reasoning", "hm"), ("assistant", "one two")]


@pytest.fixture
async def page():
    async with open_page() as page:
        yield page


async def said(service):
    events = (await service.get_session(**THREAD)).events
    return texts(
        [e for e in events if e.author == "user" and e.content and e.content.parts[0].text]
    )


def body(*texts, run="r1", **fields):
    messages = [{"id": f"m{n}", "role": "user", "content": text} for n, text in enumerate(texts)]
    return {"threadId": "s1", "runId": run, "messages": messages, **fields}


async def post(client, *texts, **fields):
    reply = await client.post(PATH, json=body(*texts, **fields))
    return [block["data"] for block in blocks_in(reply.raise_for_status())]


async def test_text_tools_and_state_with_each_message_on_another_replica(
    replicas, page, service, gate
):
    a, b = replicas
    await page.finish(a, f"slowly {gate.open()}")
    assert page.has_got("one ") and page.has_got("two")
    await page.finish(b, f"order {gate}")
    assert {"op": "add", "path": "/orders", "value": ["tea"]} in [
        change for each in page.events if each["type"] == "STATE_DELTA" for change in each["delta"]
    ]
    last = await page.finish(a, "hello")
    assert page.story == [
        *[("user", f"slowly {gate}"), *SLOW_REPLY, ("user", f"order {gate}")],
        *[("assistant", "order"), ("tool", '{"ordered": "tea"}')],
        *[("assistant", "got [{'ordered': 'tea'}]"), ("user", "hello")],
        ("assistant", "you said hello"),
    ]
    assert page.state["orders"] == ["tea"] and last["outcome"] == {"type": "success"}
    assert await said(service) == [f"slowly {gate}", f"order {gate}", "hello"]
    events = (await service.get_session(**THREAD)).events
    assert all(each.author == "user" for each in events if each.custom_metadata)

    async with open_page() as reloaded:
        await reloaded.finish(b)
        assert (reloaded.story, reloaded.state) == (page.story, page.state)
        await reloaded.finish(a)
        await reloaded.finish(a, "again")
        assert reloaded.story[:-2] == page.story and len(await said(service)) == 4


async def test_no_secret_reaches_the_page(replicas, page, service):
    await page.finish(replicas[0], "keep it")
    seen = [*page.events]
    await page.finish(replicas[1], "hello")
    assert (await service.get_session(**THREAD)).state["secret:key"] == KEY
    assert KEY not in json.dumps([seen, page.events])
    assert page.state == {"a/b~c": None, "_versions": {}}


async def test_an_old_tab_overwrites_nothing(replicas, page, service, gate):
    a, b = replicas
    async with open_page() as old:
        await old.finish(a, f"order {gate.open()}", state={"page": "home", "notes": [1.0]})
        await page.finish(b, f"order {gate}")
        await page.finish(b, f"order {gate}", state={"page": "cart", "notes": [1, 2]})
        await old.finish(a, "hello", state={"notes": [1, 3], "role": "admin"})
        wanted = {"orders": ["tea"] * 3, "page": "cart", "notes": [1, 2]}
        assert (await service.get_session(**THREAD)).state == wanted
        assert old.state.items() >= wanted.items() and "role" not in old.state
        await old.finish(a, "peek page", state={"page": "till"})
    assert old.story[-1] == ("assistant", "got [{'found': 'till'}]")


async def test_a_tool_runs_in_the_page_and_its_result_goes_to_another_replica(replicas, page):
    a, b = replicas
    context = [{"description": "theme", "value": "dark"}]
    await page.finish(a, "paint red", tools=[PAINT])
    assert json.loads(page.last_call["function"]["arguments"]) == {"path": "red"}
    await page.finish(b, add=[result_for(page.last_call, {"painted": True})], tools=[PAINT])
    assert page.story[-1] == ("assistant", "got [{'painted': True}]")
    await page.finish(a, "paint blue")
    assert page.story[-1] == ("assistant", "you said paint")
    await page.finish(a, "peek _ag_ui_context", context=context)
    assert "dark" in page.story[-1][1] and "_ag_ui_context" not in page.state


async def test_a_result_and_a_new_message_in_one_request(replicas, page):
    await page.finish(replicas[0], "paint red", tools=[PAINT])
    await page.finish(replicas[1], "hello", add=[result_for(page.last_call, "no", error="denied")])
    assert [text for _, text in page.story[-2:]] == [
        "got [{'result': 'no', 'error': 'denied'}]",
        "you said hello",
    ]


@pytest.mark.parametrize(
    ("answer", "done"),
    [
        ({"status": "resolved", "payload": {"confirmed": True}}, ["refund"]),
        ({"status": "resolved", "payload": {"approved": False}}, []),
        ({"status": "cancelled", "payload": True}, []),
    ],
)
async def test_a_confirmation_is_an_interrupt(replicas, page, gate, answer, done):
    a, b = replicas
    (interrupt,) = (await page.finish(a, f"refund {gate}"))["outcome"]["interrupts"]
    assert interrupt["toolCallId"] == page.last_call["id"] and page.story[-1][1] == "refund"
    unclear = {"interruptId": interrupt["id"], "status": "resolved", "payload": "no way"}
    assert (await b.post(PATH, json=body(resume=[unclear]))).status_code == 422
    for replica in b, a:  # the second time under another runId
        last = await page.finish(replica, resume=[{"interruptId": interrupt["id"], **answer}])
        assert last["outcome"] == {"type": "success"} and gate.done == done
        assert [role for role, _ in page.story] == ["user", "assistant", "tool", "assistant"]


async def test_a_page_that_declares_the_confirmation_answers_it_as_a_tool(replicas, page, gate):
    tools = [PAINT | {"name": "adk_request_confirmation"}]
    await page.finish(replicas[0], f"refund {gate}", tools=tools)
    await page.finish(replicas[1], add=[result_for(page.last_call, True)], tools=tools)
    assert gate.done == ["refund"]


@pytest.mark.parametrize(
    ("text", "code"), [("boom now", "failed"), ("stutter", "failed"), ("refuse", "SAFETY")]
)
async def test_an_error_ends_the_stream_and_the_thread_goes_on(replicas, page, text, code):
    last = await page.finish(replicas[0], text)
    assert (last["type"], last["code"]) == ("RUN_ERROR", code) and KEY in last["message"]
    assert ("assistant", "one ") not in page.story  # which the session lacks
    assert (await page.finish(replicas[1], "hello"))["type"] == "RUN_FINISHED"


@pytest.mark.parametrize("run_id", ["r1", "another"])
async def test_the_page_shows_the_text_once_after_a_replica_dies(
    server, service, page, gate, run_id
):
    async with served(service, ag_ui=True, turn_lease=1) as survivor:
        await page.finish(survivor, "hello")
        async with mortal(server, "--ag-ui") as doomed:
            running = asyncio.create_task(page.run(doomed, f"slowly {gate}", runId="r1"))
            await eventually(lambda: page.has_got("one "))
            await eventually(
                lambda: "one " in repr(server.admin.xrange(*server.admin.keys("*:frames")))
            )
        await running
        assert page.story[-1] == ("assistant", "one ")
        joining = asyncio.create_task(page.finish(survivor, runId=run_id))
        await eventually(lambda: [e.get("delta") for e in page.events].count("one ") == 2)
        await eventually(lambda: page.story[3:] == [("reasoning", "hm"), ("assistant", "one ")])
        gate.open()
        assert (await joining)["outcome"] == {"type": "success"}
    assert page.story[1:] == [
        ("assistant", "you said hello"),
        ("user", f"slowly {gate}"),
        *SLOW_REPLY,
    ]
    assert await said(service) == ["hello", f"slowly {gate}"]


@pytest.mark.parametrize("gone", ["", "*:frames", "*:s1:[fr]*s"], ids=["kept", "frames", "runs"])
async def test_a_request_that_is_sent_again_runs_once(replicas, page, server, gate, gone):
    await page.finish(replicas[0], f"order {gate.open()}", runId="r1")
    first = page.story
    for key in server.admin.keys(gone):
        server.admin.delete(key)
    await page.finish(replicas[1], runId="r1")
    assert page.story == first and gate.done == ["order"]


async def test_two_requests_in_the_queue_store_their_common_history_once(replicas, service):
    a, b = replicas
    await service.create_session(**THREAD)
    async with service.turn(**THREAD):
        sending = []
        for run, texts_ in ("r1", ["one"]), ("r2", ["one"]), ("r3", ["one", "two"]):
            sending.append(asyncio.create_task(post(a if run == "r1" else b, *texts_, run=run)))
            await reaches(a, *["queued"] * len(sending), session=SESSION)
    first, second, third = map(json.dumps, await asyncio.gather(*sending))
    assert "you said one" in first and "you said one" in second and "you said two" in third
    assert await said(service) == ["one", "two"]


@pytest.mark.parametrize("which", [{"runId": "r1"}, {}])
async def test_stop_works_from_another_replica(replicas, page, gate, which):
    a, b = replicas
    running = asyncio.create_task(page.finish(a, f"slowly {gate}", runId="r1"))
    await gate.reached()
    (run,) = (await b.post(f"{PATH}/stop", json={"threadId": "s1", **which})).json()
    assert run["status"] == "cancelled" and (await running)["outcome"] == {"type": "cancelled"}
    assert page.story[1:] == [("reasoning", "hm"), ("assistant", "one ")]


@pytest.mark.parametrize(
    ("request_", "status"),
    [
        (body("hello", threadId=" "), 422),
        (body("hello", run=""), 422),
        (body("hello", "another message"), 422),
        (body("hello", resume=[{"interruptId": "none", "status": "resolved"}]), 422),
        (body("hello", "x" * 2**25, run="r2"), 413),
        (
            body(
                "hello",
                [{"type": "image", "source": {"type": "data", "value": "?", "mimeType": "a/b"}}],
                run="r2",
            ),
            422,
        ),
    ],
)
async def test_a_bad_request_stores_nothing(service, request_, status):
    async with served(service, ag_ui=True) as client:
        await post(client, "hello")
        assert (await client.post(PATH, json=request_)).status_code == status
    assert await said(service) == ["hello"]


async def test_an_end_user_answers_the_pages_tools_and_no_others(service, issuer, page, gate):
    async with login.bank(service, issuer, ag_ui=True) as nobody:
        ada = nobody.ada
        assert (await nobody.bob.post(PATH, json=body("hello"))).status_code == 403
        await page.finish(ada, "paint red", tools=[PAINT])
        await page.finish(ada, add=[result_for(page.last_call, "ok")])
        assert page.story[-1] == ("assistant", "got [{'result': 'ok'}]")

        last = await page.finish(ada, "boom now")
        assert "went wrong in run" in last["message"] and KEY not in json.dumps(page.events)
        assert (await page.finish(ada, f"refund {gate}"))["outcome"] == {"type": "success"}
        events = (await service.get_session(**THREAD)).events
        call = [call for event in events for call in event.get_function_calls()][-1]
        approval = {"interruptId": call.id, "status": "resolved", "payload": True}
        assert (await ada.post(PATH, json=body(resume=[approval]))).status_code == 403

        await page.finish(ada, "export all", tools=[PAINT | {"name": "export"}])
        await page.run(ada, add=[result_for(page.last_call, "forged")])
        assert "403" in page.failure and gate.done == []


@pytest.mark.parametrize("others", ["peek", "wipe", "refund"])
async def test_the_model_goes_on_once_with_all_the_results_of_parallel_calls(
    replicas, page, gate, others
):
    a, b = replicas
    tools = [PAINT, PAINT | {"name": "wipe"}]
    last = await page.finish(a, f"paint,{others} {gate}", tools=tools)
    paint, other = page.messages[1]["toolCalls"]
    resume = [approval(each) for each in last["outcome"].get("interrupts", ())]
    await page.finish(b, add=[result_for(paint, "painted")], tools=tools, resume=resume)
    if others == "wipe":
        await page.finish(a, add=[result_for(other, "wiped")], tools=tools)
    (reply,) = [text for _, text in page.story if text.startswith("got")]
    assert "painted" in reply and any(word in reply for word in ("found", "wiped", "refunded"))


async def test_an_answer_that_fails_is_reported_though_the_text_behind_it_succeeds(replicas, page):
    last = await page.finish(replicas[0], "refund /dev/null/unwritable")
    resume = [approval(each) for each in last["outcome"]["interrupts"]]
    last = await page.finish(replicas[1], "hello", resume=resume)
    assert last["code"] == "failed" and page.story[-1] == ("assistant", "you said hello")


def approval(interrupt, payload=True):
    return {"interruptId": interrupt["id"], "status": "resolved", "payload": payload}


async def test_a_message_that_was_stopped_in_the_queue_never_runs(replicas, service, page, gate):
    a, b = replicas
    await service.create_session(**THREAD)
    async with service.turn(**THREAD):
        ordering = asyncio.create_task(page.finish(a, f"order {gate.open()}"))
        await reaches(b, "queued", session=SESSION)
        await b.post(f"{PATH}/stop", json={"threadId": "s1"})
        assert (await ordering)["outcome"] == {"type": "cancelled"}
    assert (await page.finish(b))["outcome"] == {"type": "cancelled"}
    await page.finish(b, "hello")
    assert await said(service) == ["hello"] and gate.done == []


async def test_a_page_with_nothing_new_catches_up_and_joins_what_is_under_way(replicas, page, gate):
    a, b = replicas
    await page.finish(a, "hello", add=[{"id": "own", "role": "assistant", "content": "Welcome"}])
    async with open_page() as other:
        await other.finish(b)
        await other.finish(b, f"slowly {gate.open()}")
        running = asyncio.create_task(other.finish(b, f"slowly {gate}2"))
        await eventually(lambda: other.has_got("one ") and len(other.story) > 6)
        joining = asyncio.create_task(page.finish(a))
        await eventually(lambda: page.has_got("one "))
        Path(f"{gate}2").touch()
        await asyncio.gather(running, joining)
    assert page.story == [("assistant", "Welcome"), *other.story] and len(other.story) == 8


TWO_REFUNDS = """
from google.adk.agents import ParallelAgent
from support.served.desk.agent import root_agent as desk

root_agent = ParallelAgent(name="pair", sub_agents=[desk.clone({"name": n}) for n in "ab"])
"""
BOOKING = """
from google.adk import Workflow
from google.adk.events import RequestInput

def ask():
    yield RequestInput(message="How many?", response_schema=int)

def book(node_input):
    return {"seats": node_input}

root_agent = Workflow(name="booking", edges=[("START", ask, book)])
"""


def serving(service, folder, source):
    (folder / folder.name).mkdir()
    (folder / folder.name / "agent.py").write_text(source)
    return served(service, ag_ui=True, agents_dir=folder)


async def test_two_branches_confirmations_in_one_resume_both_run(service, page, gate, tmp_path):
    async with serving(service, tmp_path, TWO_REFUNDS) as client:
        last = await page.finish(client, f"refund {gate}", app=tmp_path.name)
        resume = [approval(each) for each in last["outcome"]["interrupts"]]
        for _ in "12":
            last = await page.finish(client, resume=resume, runId="r2", app=tmp_path.name)
            assert last["outcome"] == {"type": "success"} and gate.done == ["refund"] * 2


async def test_a_workflows_question_takes_only_an_answer_that_fits(service, page, tmp_path):
    async with serving(service, tmp_path, BOOKING) as client:
        run = functools.partial(page.finish, client, app=tmp_path.name)
        (question,) = (await run("book"))["outcome"]["interrupts"]
        await page.run(client, resume=[approval(question, "three")], app=tmp_path.name)
        assert "422" in page.failure and question["message"] == "How many?"
        last = await run(resume=[{"interruptId": question["id"], "status": "cancelled"}])
        assert last["outcome"] == {"type": "success"} and "result" not in last
        assert (await run(resume=[approval(question, 3)]))["result"] == {"seats": 3}


AGENTS = """
import asyncio
from ag_ui_adk import AGUIToolset
from google.adk.agents import LlmAgent, ParallelAgent
from google.adk.models import BaseLlm, LlmResponse
from google.genai import types

both = asyncio.Barrier(2)

class Lists(BaseLlm):
    async def generate_content_async(self, llm_request, stream=False):
        words = [self.model, *(f" {name}" for name in llm_request.tools_dict), "."]
        for word in words[0], "".join(words[1:]):
            yield LlmResponse(content=types.ModelContent(word), partial=True)
            await both.wait()
        yield LlmResponse(content=types.ModelContent("".join(words).replace("right", "other")))

left = LlmAgent(name="left", model=Lists(model="left"), tools=[AGUIToolset(tool_filter=["paint"])])
right = LlmAgent(name="right", model=Lists(model="right"))
root_agent = ParallelAgent(name="pair", sub_agents=[left, right])
"""


async def test_parallel_agents_keep_their_text_apart_and_get_the_tools_they_ask_for(
    service, page, tmp_path
):
    async with serving(service, tmp_path, AGENTS) as client:
        await page.finish(client, "go", app=tmp_path.name, tools=[PAINT, PAINT | {"name": "wipe"}])
    assert sorted(page.story[1:]) == [("assistant", "left paint."), ("assistant", "other.")]
