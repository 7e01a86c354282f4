"""Holds a run's stored events against what its tools did, and what its followers saw."""

from collections import Counter

from chaos.runs.evidence import text_of
from chaos.runs.fleet import GRACE
from redis_sessions._sessions.open_calls import OUTCOME_UNKNOWN

TOOLS = ("label", "pack", "pay")
ANSWERS = [("charge", "Card charged."), ("ship", "Parcel sent.")]


def check_calls(case):
    calls, called = case.calls, {entry.name for entry in case.noted("called")}
    if Counter(each.id for each in calls) != Counter(each.id for each in case.responses):
        yield f"it has {len(calls)} calls and {len(case.responses)} responses"
    if len({each.name for each in calls}) < len(calls):
        yield "its model was asked again for a call that it had made"
    if not case.may_have_lost_writes:
        for tool in called - {each.name for each in calls}:
            yield f"{tool} ran, and the session does not show it"
    yield from _check_results(case)


def _check_results(case):
    returned = {entry.name: entry for entry in case.noted("returned")}
    hows = ["cancelled"] * (case.run.status == "cancelled" or case.was_cancelled_in_a_rollback)
    hows += ["interrupted"] * (case.run.attempt > 1 or case.run.status in ("failed", "interrupted"))
    closings = [{"error": OUTCOME_UNKNOWN.format(how=how)} for how in hows]
    for each in case.responses:
        if each.response in closings:
            if each.name in returned and _must_be_kept(case, returned[each.name]):
                yield f"{each.name} had finished, and its result was not kept"
        elif each.response != ({"done": each.name} if each.name in TOOLS else {"result": None}):
            yield f"{each.name} has neither its result nor our closing text: {each.response}"
        elif each.name in TOOLS and each.name not in returned:
            yield f"{each.name} has a result, and never returned"


def _must_be_kept(case, result):
    """Unless it died with its process, or came while a stop was on its way to the tool."""
    own = [fault for fault in case.faults if fault.pid == result.pid]
    stops = [fault.began + GRACE for fault in own if fault.kind == "stop_replica"]
    stops += filter(None, [case.order.cancelled_at])
    is_struck = any(fault.kind in ("kill_replica", "hang_replica") for fault in own)
    return not (is_struck or case.may_have_lost_writes) and all(result.at < at for at in stops)


def check_steps(case):
    """In a run that succeeds, a tool that did not run has been closed as unknown."""
    said = [(e.author, text_of(e)) for e in case.events if text_of(e) and not e.interrupted]
    whole = [("user", case.order and case.order.text), *ANSWERS]
    has_succeeded = case.run.status == "succeeded"
    if said != (whole if has_succeeded else whole[: len(said)]):
        yield f"its message and answers are not stored once each: {said}"
    if has_succeeded and not {*TOOLS} <= {each.name for each in case.calls}:
        yield "it succeeded, and left out a tool"
    filed = [
        e.actions.state_delta["filed"] for e in case.events if "filed" in e.actions.state_delta
    ]
    if has_succeeded and filed != [case.order.text]:
        yield f"its after_agent_callback left {len(filed)} events"


def check_stop(case):
    stops, status = [each for each in case.events if each.interrupted], case.run.status
    is_stopped = status in ("cancelled", "interrupted")
    marks = [{"run_status": s} for s in (status, *["cancelled"] * case.was_cancelled_in_a_rollback)]
    if stops != (case.events[-1:] if is_stopped else []):
        yield f"it has {len(stops)} stop markers, or one that is not its last event"
    elif stops and stops[0].custom_metadata not in marks:
        yield f"its stop marker says {stops[0].custom_metadata}"
    elif stops:
        kept, seen = text_of(stops[0]), _unfinished_text(case.frames)
        # A full store takes no frames, so the text may have gone on, or been finished, unseen.
        texts = map(text_of, case.events[-2:])
        if kept != seen and not (case.met("fill_up") and any(t.startswith(seen) for t in texts)):
            yield f"it was stopped after streaming {seen!r}, and kept {kept!r}"


def _unfinished_text(frames):
    text = ""
    for frame in frames:
        event = frame.data if frame.kind == "event" else {}
        if event.get("partial"):
            text += event["content"]["parts"][0]["text"]
        elif frame.kind == "restart" or ("content" in event and not event.get("interrupted")):
            text = ""
    return text
