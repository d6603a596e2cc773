"""The graph of a flow and its statistics, shared by the SVG and text renderers."""

from collections import defaultdict
from dataclasses import dataclass, field

from agentlab.flows.engine import ANY_STATE, END, CompiledRule, Flow
from agentlab.views.flow_statistics import FlowStatistics, StepStatistics
from agentlab.views.formatting import UNKNOWN, format_plural


@dataclass
class Node:
    """A state or a step, with its display text."""

    name: str
    is_step: bool
    role: str = ""  # of a state: "start" or "end"
    guard: str = ""
    path_positions: str = ""
    summary: str = ""
    failures: str = ""
    used: bool = False


@dataclass
class Graph:
    """Nodes and arrows. `arrows` maps (tail index, head index) to a traversal count."""

    title: str
    caption: list[str]
    nodes: list[Node] = field(default_factory=list)
    arrows: dict[tuple[int, int], int] = field(default_factory=dict)
    is_list: bool = False
    is_wired: bool = False
    has_statistics: bool = False


def build_graph(flow: Flow, statistics: FlowStatistics | None, caption: list[str]) -> Graph:
    """Return the graph of `flow`, annotated with `statistics` and `caption`."""
    is_list = (flow.starts, flow.ends) == ((ANY_STATE,), (END,))
    if is_list:
        caption = [*caption, "The first rule from the top that holds fires."]
    graph = Graph(flow.name, caption, is_list=is_list, is_wired=flow.joins)
    graph.has_statistics = statistics is not None
    state_names = [
        state for rule in flow.compiled_rules for state in (*rule.sources, *rule.targets)
    ]
    states = {
        name: n for n, name in enumerate(dict.fromkeys([*flow.starts, *state_names, *flow.ends]))
    }
    roles = dict.fromkeys(flow.starts, "start") | dict.fromkeys(flow.ends, "end")
    graph.nodes += [Node(name, False, roles.get(name, "")) for name in states]
    for step, rule in enumerate(flow.compiled_rules, len(states)):
        step_statistics = statistics.steps[rule.name] if statistics else StepStatistics()
        graph.nodes.append(_build_step_node(rule, _describe_guard(flow, rule), step_statistics))
        graph.arrows |= {
            (states[name], step): step_statistics.sources[name] for name in rule.sources
        }
        graph.arrows |= {
            (step, states[name]): step_statistics.targets[name] for name in rule.targets
        }
    for (tail, head), traversal_count in graph.arrows.items():
        if traversal_count:
            graph.nodes[tail].used = True
            graph.nodes[head].used = True
    return graph


def _describe_guard(flow: Flow, rule: CompiledRule) -> str:
    if rule.when:
        return f"if {rule.why}"
    is_fallback = any(
        other.when and _takes_precedence(flow, other, rule) for other in flow.compiled_rules
    )
    return "otherwise" if is_fallback or rule.why == "otherwise" else ""


def _takes_precedence(flow: Flow, guarded: CompiledRule, rule: CompiledRule) -> bool:
    if flow.joins:
        return {*guarded.sources} <= {*rule.sources} and {*guarded.targets} <= {*rule.targets}
    return any(source in rule.sources for source in guarded.sources)


def _build_step_node(rule: CompiledRule, guard: str, step_statistics: StepStatistics) -> Node:
    node = Node(rule.name, True, guard=guard, used=bool(step_statistics.fire_count))
    if not step_statistics.fire_count:
        return node
    details = (
        []
        if step_statistics.path_positions
        else [f"fired {format_plural(step_statistics.fire_count, 'time')}"]
    )
    details.append(_describe_tokens(step_statistics))
    if step_statistics.handed_over:
        times = (
            f" {format_plural(step_statistics.handed_over, 'time')}"
            if step_statistics.fire_count > 1
            else ""
        )
        details.append(f"handed over{times}")
    node.path_positions = ", ".join(map(str, step_statistics.path_positions))
    node.summary = ", ".join(details)
    node.failures = _describe_failures(step_statistics)
    return node


def _describe_tokens(step_statistics: StepStatistics) -> str:
    known = format_plural(step_statistics.tokens, "token")
    if step_statistics.unmetered_calls and step_statistics.tokens:
        return f"{known} + {UNKNOWN} in {format_plural(step_statistics.unmetered_calls, 'call')}"
    return f"tokens {UNKNOWN}" if step_statistics.unmetered_calls else known


def _describe_failures(step_statistics: StepStatistics) -> str:
    if not (status_counts := sorted(step_statistics.failures.items())):
        return ""
    kinds = ", ".join(
        f"{n:,} {status}" if len(status_counts) > 1 else status for status, n in status_counts
    )
    rescued = f", {step_statistics.rescued:,} rescued" if step_statistics.rescued else ""
    return f"{format_plural(step_statistics.failures.total(), 'failure')}{rescued}: {kinds}"


def sort_nodes(graph: Graph) -> list[int]:
    """Return the node indices of `graph` in reverse postorder.

    Only arrows that close a cycle point upward, and rules keep their priority order.
    """
    successors = defaultdict(list)
    for tail, head in graph.arrows:
        successors[tail].append(head)
    starts = [n for n, node in enumerate(graph.nodes) if node.role == "start"]
    stack = [(n, False) for n in [*range(len(graph.nodes)), *starts]]
    visited = set()
    finished = []
    while stack:
        node, is_finished = stack.pop()
        if is_finished:
            finished.append(node)
        elif node not in visited:
            visited.add(node)
            stack += [(node, True), *((head, False) for head in successors[node])]
    return finished[::-1]
