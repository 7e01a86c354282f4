"""What must hold of a conversation that had a crash, beside the same one undisturbed."""

from collections import Counter
from dataclasses import dataclass

from google.adk.sessions import Session

from crashes.agents import World
from crashes.trees import BASIC_KINDS, WAITING_KINDS


@dataclass
class Outcome:
    world: World
    session: Session
    status: str = "succeeded"
    """Of the run that crashed."""
    error: str | None = None

    def texts(self):
        parts = [(e.author, p) for e in self.session.events if e.content for p in e.content.parts]
        return Counter((author, part.text) for author, part in parts if part.text)

    def prompts(self):
        return Counter((name, *filter(None, parts)) for name, parts, _ in self.world.prompts)

    def unanswered(self):
        """The names of the calls that have no response."""
        events = self.session.events
        answered = {each.id for event in events for each in event.get_function_responses()}
        return {
            c.name for event in events for c in event.get_function_calls() if c.id not in answered
        }

    def unknown(self):
        """The name of each call that was closed, by its id."""
        responses = [r for event in self.session.events for r in event.get_function_responses()]
        return {r.id: r.name for r in responses if "outcome is unknown" in str(r.response)}


def faults(tree, expected, found):
    kinds = {call.name: call for node in tree.walk() for call in node.calls()}
    unknown = found.unknown()
    twice = [call for call, n in Counter(found.world.effects).items() if n > 1 and call[1]]
    if twice:
        yield f"ran twice: {twice}"
    # ADK itself leaves a job's call without a response.
    unpaired = [
        {name for *_, names in o.world.prompts for name in names} for o in (found, expected)
    ]
    steps = [step for node in tree.walk() for script in node.scripts for step in script.steps]
    jobs = {call.name for step in steps if step[0].kind == "job" for call in step}
    closed = {*unknown.values()} - found.unanswered()
    if names := unpaired[0] - unpaired[1] - (jobs - closed):
        yield f"a prompt has calls with no response: {names}"
    if found.status != "succeeded":
        if found.status != "interrupted" or tree.kinds() <= BASIC_KINDS:
            yield f"ended as {found.status}: {found.error}"
        return
    if steering := {*unknown.values()} - kinds.keys():
        yield f"closed a call that was safe to make: {steering}"
    elif waits := [name for name in unknown.values() if _may_wait(kinds[name])]:
        # The agent no longer waits, so the rest differs.
        yield from _untold(tree, waits, expected, found)
    else:
        yield from _other_work(tree, kinds, expected, found)


def _may_wait(call):
    return call.kind in WAITING_KINDS or bool(call.agent and call.agent.kinds() & WAITING_KINDS)


def _untold(tree, names, expected, found):
    told = {part for _, parts, _ in found.world.prompts for part in parts}
    # ADK itself may give up a call to a sub-agent, or hide one from an agent with no history.
    hidden = expected.unanswered() & {node.name for node in tree.walk()}
    hidden |= {call.name for node in tree.walk() if not node.sees_history for call in node.calls()}
    if not any(f"result {name}" in told or name in hidden for name in names):
        yield f"no model was told of {names}"


def _other_work(tree, kinds, expected, found):
    unknown = found.unknown()
    closed_agents = [kinds[name].agent for name in unknown.values() if kinds[name].agent]
    inside = {node.name for agent in closed_agents for node in agent.walk()}
    inside |= {call.name for a in closed_agents for node in a.walk() for call in node.calls()}

    def outside(counts, name_of=lambda key: key):
        return {k: n for k, n in counts.items() if name_of(k).split("_")[-1] not in inside}

    began = {call_id for _, call_id in found.world.effects}
    effects = Counter(name for name, _ in found.world.effects)
    effects.update(name for call_id, name in unknown.items() if call_id not in began)
    wanted = Counter(name for name, _ in expected.world.effects)
    states = [
        outside({k: v for k, v in each.session.state.items() if k not in unknown.values()})
        for each in (found, expected)
    ]
    texts = [outside(each.texts(), lambda key: key[0]) for each in (found, expected)]
    for what, ours, theirs in [
        ("effects", outside(effects), outside(wanted)),
        ("texts", *texts),
        ("state", *states),
    ]:
        if ours != theirs:
            different = {
                k: (ours.get(k), theirs.get(k))
                for k in {*ours, *theirs}
                if ours.get(k) != theirs.get(k)
            }
            yield f"other {what} (found, expected): {different}"
    if skipped := outside(Counter(expected.world.callbacks) - Counter(found.world.callbacks)):
        yield f"callbacks skipped: {skipped}"
    if tree.kinds() <= BASIC_KINDS:
        for prompt in _settled_prompts(tree, found).keys() - expected.prompts().keys():
            yield f"a prompt that no undisturbed run has: {prompt}"


def prompts_differ(tree, ours, stock):
    return _settled_prompts(tree, ours) != _settled_prompts(tree, stock)


def _settled_prompts(tree, outcome):
    """An agent with no history begins at the last event before it.

    Parallel branches race for that place, and a call that is closed before a transfer moves it.
    """
    steps = [s.steps[-1] for n in tree.walk() for s in n.scripts if s.steps and s.end != "text"]
    is_closed = {call.name for step in steps for call in step} & {*outcome.unknown().values()}
    is_unsettled = is_closed or {"parallel", "fork"} & tree.kinds()
    names = {node.name for node in tree.walk() if is_unsettled and not node.sees_history}
    return {prompt: n for prompt, n in outcome.prompts().items() if prompt[0] not in names}
