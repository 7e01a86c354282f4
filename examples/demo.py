"""Replicas of the cafe take turns, race, and die in mid-reply. Usage: demo.py [REDIS_URL]"""

import asyncio
import contextlib
import logging
import os
import sys
import time
import warnings

from cafe.agent import RECEIPT
from demo_replicas import APP, GUEST, Replica, ReplicaInItsOwnProcess, ReplicaInThisProcess
from google.adk.events import Event

from redis_sessions import RedisSessionsError, RedisSessionService


def text_of(event: Event | None) -> str:
    parts = event.content.parts if event and event.content else None
    return "".join(part.text or "" for part in parts or ())


async def talk(name: str, replica: Replica, session_id: str, text: str) -> None:
    frames = replica.follow(session_id, await replica.start(session_id, text))
    reply = "".join([text_of(event) async for _, _, event in frames])
    print(f"  [{name}, {session_id}] {text}\n      -> {reply}")


async def die_in_mid_reply(b: Replica, c: Replica, service: RedisSessionService) -> None:
    message = "An espresso, please."
    print(f"  [B, friday] {message}\n      -> ", end="")
    run_id, cursor = await b.start("friday", message, streaming=True), None
    async with contextlib.aclosing(b.follow("friday", run_id)) as frames:
        heard = ""
        while len(heard.split()) < 2:
            _, cursor, event = await anext(frames)
            heard += text_of(event)
            print(text_of(event), end="", flush=True)
    died = time.monotonic()
    await b.die()
    print(f"...\n  B {b.FATE}. The guest's client asks C for the rest.")

    has_restarted = False
    async for kind, _, event in c.follow("friday", run_id, cursor):
        if kind == "restart":
            has_restarted, waited = True, time.monotonic() - died
            print(f"  [C, friday] takes the run over after {waited:.1f} s\n      -> ", end="")
        elif has_restarted and event and event.partial:
            print(text_of(event), end="", flush=True)

    session = await service.get_session(app_name=APP, user_id=GUEST, session_id="friday")
    assert session is not None
    calls = [call.name for event in session.events for call in event.get_function_calls()]
    print(f"\n  Tool calls: {calls}. The order: {session.state.get('current_order')}.")


async def tour(url: str, service: RedisSessionService) -> None:
    is_embedded = url.startswith("embedded:")
    start = ReplicaInThisProcess.running if is_embedded else ReplicaInItsOwnProcess.running
    for session_id in ("monday", "phone", "laptop", "friday"):
        await service.create_session(app_name=APP, user_id=GUEST, session_id=session_id)

    async with start(url) as b:
        async with start(url) as a:
            print("1. Replicas A and B take turns in one conversation.")
            await talk("A", a, "monday", "An oat latte, please.")
            await talk("B", b, "monday", "An espresso, please.")
            await talk("A", a, "monday", "The receipt, please.")

            print("\n2. What A learns, another replica is told.")
            async with service.subscribe(app_name=APP, user_id=GUEST) as changes:
                await talk("A", a, "monday", "I am allergic to nuts.")
                async for change in changes:
                    if change.scope == "user":
                        print(f"  [subscriber] {change.author} set {change.delta}")
                        break

        async with start(url) as c:
            print("\n3. A is replaced by C. It has the allergy, the receipt and the visit.")
            await talk("C", c, "phone", "Hello again!")
            await talk("C", c, "phone", "An almond croissant, please.")
            receipt = await c.read_file("monday", RECEIPT)
            print(f"  [C, monday] opens {RECEIPT}\n      -> {', '.join(receipt.splitlines())}")
            await talk("C", c, "phone", "Do you remember my latte?")

            print("\n4. Two conversations rewrite the same keys at once. Nothing is lost.")
            before = (await service.get_app_state(app_name=APP))["orders"]
            await asyncio.gather(
                talk("B", b, "phone", "I can't have dairy."),
                talk("C", c, "laptop", "I can't have sesame."),
            )
            await asyncio.gather(
                talk("B", b, "phone", "An espresso, please."),
                talk("C", c, "laptop", "An oat latte, please."),
            )
            state = await service.get_user_state(app_name=APP, user_id=GUEST)
            avoided = ", ".join(sorted(state["dietary_preferences"]))
            after = (await service.get_app_state(app_name=APP))["orders"]
            print(f"  user:dietary_preferences (no policy): {avoided}")
            print(f"  app:orders (add): {before} -> {after}")

            print("\n5. B goes down in mid-reply. C finishes it, and the order is placed once.")
            await die_in_mid_reply(b, c, service)
    if is_embedded:
        print(
            "\nThe embedded store lives in this process, so B could not be killed: it handed its"
            "\nrun over, as in a deploy. To see a real kill: make demo URL=redis://127.0.0.1:6379"
        )


async def main(url: str) -> None:
    async with RedisSessionService(url) as service:
        await tour(url, service)
        await service.delete_user(app_name=APP, user_id=GUEST)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", r"\[EXPERIMENTAL\]")
    # Step 5 tells of these itself, and their log lines would land in the middle of its reply.
    logging.getLogger("redis_sessions").addFilter(
        lambda record: getattr(record, "incident", None) not in ("handover", "takeover")
    )
    os.environ.setdefault("CAFE_THINK_SECONDS", "0.2")
    os.environ.setdefault("CAFE_WORD_SECONDS", "0.15")
    try:
        asyncio.run(main(sys.argv[1] if len(sys.argv) > 1 else "embedded://"))
    except (RedisSessionsError, ValueError) as error:
        sys.exit(f"Error: {error}")
