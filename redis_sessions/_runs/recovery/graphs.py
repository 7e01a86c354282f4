"""Checks what ADK will do when it resumes a `Workflow`, and prepares the nodes that it restarts.

ADK passes over each node that has stored an output or a route. It runs the others from their
start, or, if a function has stored anything at all, takes that one for finished.
"""

from collections import Counter, defaultdict

from google.adk.agents import BaseAgent, LlmAgent
from google.adk.events import Event
from google.adk.workflow import START, BaseNode, JoinNode, Workflow

from . import steps
from .plan import CannotGoOnError, Plan


def plan_graph(plan: Plan, root: BaseNode) -> None:
    invocation = [e for e in plan.trail.events if e.invocation_id == plan.trail.invocation_id]
    _plan_node(plan, root, f"{root.name}@1", invocation, has_successor_begun=False)


def _plan_node(
    plan: Plan, node: BaseNode, path: str, events: list[Event], *, has_successor_begun: bool
) -> bool:
    """Returns whether the nodes behind it may have begun."""
    if isinstance(node, Workflow):
        return _plan_workflow(plan, node, path, events)
    # An answer to its call runs an agent again, though it has a result from an earlier run.
    own = [each for each in events if each in plan.trail.own and each.author == node.name]
    has_result = any(
        path in (e.node_info.output_for or ()) or e.actions.route is not None for e in own or events
    )
    waiting = [each for each in plan.unanswered.waiting if each.event in events]
    if has_result or waiting:
        if isinstance(node, BaseAgent) and own and not has_successor_begun:
            last = steps.last_step(reversed(own))
            if waiting and not (last and steps.ends_the_work(last)):
                raise CannotGoOnError(f"ADK would not come back to {node.name}, whose call waits")
            if not plan.has_ended(node, events):
                plan.restart(node, events)
        return not waiting
    if isinstance(node, LlmAgent):
        plan.restart(node, events)
        return False
    if isinstance(node, JoinNode):
        return False
    is_passed_over = bool(events) and not node.rerun_on_resume
    if is_passed_over and has_successor_begun:
        return True
    calls = [call.name for each in events for call in each.get_function_calls()]
    if is_passed_over or not all(map(plan.may_repeat, [node.name, *calls])):
        raise CannotGoOnError(f"the node {node.name} of its workflow may have been under way")
    return True


def _plan_workflow(plan: Plan, workflow: Workflow, path: str, events: list[Event]) -> bool:
    """Follows the edges as ADK will. Returns whether every way through may have ended."""
    if not (graph := workflow.graph):
        return True
    by_run = defaultdict[str, list[Event]](list)
    for event in events:
        if event.node_info.path.startswith(f"{path}/"):
            by_run[event.node_info.path.removeprefix(f"{path}/").split("/")[0]].append(event)
    nodes = {node.name: node for node in graph.nodes}
    inputs = Counter(edge.to_node.name for edge in graph.edges)
    due, arrivals, runs = (
        graph.get_next_pending_nodes(START.name, None),
        Counter[str](),
        Counter[str](),
    )
    has_ended, most_runs = True, len(by_run) + 1
    while due:
        name = due.pop(0)
        arrivals[name] += 1
        if isinstance(nodes[name], JoinNode) and arrivals[name] % inputs[name]:
            continue
        runs[name] += 1
        run = f"{name}@{runs[name]}"
        own = by_run.pop(run, [])
        route = next((e.actions.route for e in reversed(own) if e.actions.route is not None), None)
        behind = (
            graph.get_next_pending_nodes(name, route) if own else _always_behind(workflow, name)
        )
        has_begun = any(f"{each}@{runs[each] + 1}" in by_run for each in behind)
        if not _plan_node(plan, nodes[name], f"{path}/{run}", own, has_successor_begun=has_begun):
            has_ended = False
        elif runs[name] <= most_runs:  # repeatable nodes may form a cycle
            due += behind
    for run in by_run:
        raise CannotGoOnError(f"its workflow might not come back to the node {run.split('@')[0]}")
    return has_ended


def _always_behind(workflow: Workflow, name: str) -> list[str]:
    assert workflow.graph
    return [edge.to_node.name for edge in workflow.graph.edges if edge.from_node.name == name]
