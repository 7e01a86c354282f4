"""Draws a tree of agents from a seed. Odd seeds use only the kinds that must always go on."""

import itertools
import random
from dataclasses import dataclass, field


@dataclass
class Call:
    name: str
    kind: str = "tool"
    """Or: confirmed, job, pending_job, agent_tool, single_turn, task."""
    agent: "Node | None" = None


@dataclass
class Script:
    """What a model does in one entry of its agent."""

    steps: list[list[Call]]
    end: str = "text"
    """Or: exit_loop, finish_task, or the name of an agent to transfer to."""
    ends_beside_calls: bool = False


@dataclass
class Node:
    name: str
    kind: str
    """llm, sequential, parallel, loop, custom, workflow, fork or function."""
    children: list["Node"] = field(default_factory=list)
    scripts: list[Script] = field(default_factory=list)
    """One for each entry. The last one repeats."""
    mode: str | None = None
    sees_history: bool = True
    has_output_key: bool = False
    before: str | None = None
    after: str | None = None
    """What a callback does: silent, state or text."""
    rounds: int = 0

    def calls(self):
        return [call for script in self.scripts for step in script.steps for call in step]

    def walk(self):
        yield self
        for each in [*self.children, *(call.agent for call in self.calls() if call.agent)]:
            yield from each.walk()

    def kinds(self):
        calls = (call.kind for node in self.walk() for call in node.calls())
        return {node.kind for node in self.walk()} | set(calls)

    def __str__(self):
        scripts = [
            " ".join([*("+".join(f"{c.name}:{c.kind}" for c in step) for step in s.steps), s.end])
            + "(beside)" * s.ends_beside_calls
            for s in self.scripts
        ]
        traits = [self.mode, not self.sees_history and "no history", self.rounds]
        traits += [self.has_output_key and "output_key", self.before and f"before:{self.before}"]
        traits += [self.after and f"after:{self.after}", scripts]
        lines = [" ".join([self.name, self.kind, *map(str, filter(None, traits))])]
        for each in [*self.children, *(call.agent for call in self.calls() if call.agent)]:
            lines += [f"  {line}" for line in str(each).splitlines()]
        return "\n".join(lines)


BASIC_KINDS = {"llm", "tool", "sequential", "parallel", "loop"}
WAITING_KINDS = {"confirmed", "job", "pending_job"}


class _Drawing:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.is_basic = seed % 2 == 1
        self._numbers = itertools.count()
        self._agents_left = self.random.randint(2, 7)
        self._has_nodes = False
        """ADK runs sub-agents with a mode only under a root that it runs as a node."""

    def root(self):
        kind = self.random.choice(["llm", "llm", "any", "any" if self.is_basic else "workflow"])
        self._has_nodes = kind != "any"
        if kind == "workflow":
            return self._workflow(depth=0)
        return self._llm(0, is_top=True) if kind == "llm" else self._composite(0, in_loop=False)

    def _chance(self, share):
        return self.random.random() < share

    def _node(self, kind, **fields):
        self._agents_left -= 1
        before = self.random.choice([None] * 12 + ["silent", "state", "state", "state", "text"])
        after = self.random.choice([None] * 5 + ["silent", "state", "text"])
        return Node(f"a{next(self._numbers)}", kind, before=before, after=after, **fields)

    def _agent(self, depth, *, in_loop, can_exit):
        if not self.is_basic and self._chance(0.08):
            return self._node("custom")
        if depth < 3 and self._agents_left > 1 and self._chance(0.4):
            return self._composite(depth, in_loop=in_loop)
        return self._llm(depth, can_exit=can_exit)

    def _composite(self, depth, *, in_loop):
        node = self._node(self.random.choice(["sequential", "parallel", "loop"]))
        node.rounds = self.random.randint(2, 3 - in_loop) if node.kind == "loop" else 0
        in_loop = in_loop or node.kind == "loop"
        # An exit from a branch cancels the others, wherever they happen to be.
        can_exit = in_loop and node.kind != "parallel"
        for _ in range(self.random.randint(1 + (node.kind != "loop"), 2 + (self._agents_left > 3))):
            node.children.append(self._agent(depth + 1, in_loop=in_loop, can_exit=can_exit))
        return node

    def _llm(self, depth, *, can_exit=False, is_top=False, way_back=None):
        node = self._node("llm", has_output_key=self._chance(0.3))
        while depth < 3 and self._agents_left > 0 and self._chance(0.75 if is_top else 0.3):
            if self._chance(0.5):
                child = self._composite(depth + 1, in_loop=False)
            else:
                back = self.random.choice([node, *node.children]).name
                child = self._llm(depth + 1, is_top=is_top, way_back=self._chance(0.7) and back)
            node.children.insert(0, child)
        for target in [*(each.name for each in node.children), *filter(None, [way_back])]:
            steps = self._steps(node, is_top)
            is_plain = bool(steps) and all(call.kind == "tool" for call in steps[-1])
            node.scripts.append(Script(steps, target, is_plain and self._chance(0.3)))
        node.sees_history = bool(node.scripts) or self._chance(0.7)
        node.scripts.append(Script(self._steps(node, is_top)))
        if can_exit and self._chance(0.4):
            node.scripts.append(Script(self._steps(node, is_top), "exit_loop"))
        return node

    def _steps(self, node, is_top, *, is_plain=False):
        steps = []
        for _ in range(self.random.choice([0, 1, 1, 2])):
            step = [Call(f"t{next(self._numbers)}") for _ in range(self.random.choice([1, 1, 2]))]
            if not (self.is_basic or is_plain) and self._chance(0.45):
                step[0] = self._special_call(is_top)
                step = step[:1] if step[0].kind == "task" else step
            steps.append(step)
        return steps

    def _special_call(self, is_top):
        kinds = ["confirmed", "job", "pending_job", "agent_tool"]
        kinds += ["single_turn"] * 2 * self._has_nodes + ["task"] * 2 * is_top
        if (kind := self.random.choice(kinds)) in WAITING_KINDS:
            return Call(f"t{next(self._numbers)}", kind)
        agent = self._leaf(None if kind == "agent_tool" else kind)
        return Call(agent.name, kind, agent)

    def _leaf(self, mode):
        node = self._node("llm", mode=mode)
        # ADK refuses a second output, and a task that a callback has answered never ends.
        node.after = "state" if node.after == "text" else node.after
        node.before = "state" if node.before == "text" else node.before
        steps = self._steps(node, is_top=False, is_plain=self._chance(0.8))
        node.scripts = [Script(steps, "finish_task" if mode == "task" else "text")]
        return node

    def _workflow(self, depth):
        node = Node(f"w{next(self._numbers)}", "workflow")
        for _ in range(self.random.randint(1, 3)):
            kind = self.random.choice(
                ["llm"] * 4 + ["function", "fork"] + ["workflow"] * (not depth)
            )
            if kind == "llm":
                child = self._leaf(None)
            elif kind == "function":
                child = Node(f"f{next(self._numbers)}", kind)
            elif kind == "fork":
                child = Node(f"j{next(self._numbers)}", kind, [self._leaf(None), self._leaf(None)])
            else:
                child = self._workflow(depth + 1)
            node.children.append(child)
        return node


def draw(seed):
    """The tree, and what its app says of being resumable."""
    drawing = _Drawing(seed)
    root = drawing.root()
    # With no history, whether it sees the answer to its call would depend on a race of branches.
    for node in root.walk() if "parallel" in root.kinds() else ():
        node.sees_history |= bool(node.kinds() & WAITING_KINDS)
    return root, drawing.random.choice([None, None, True])
