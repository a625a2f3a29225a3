"""Counts a run's model calls and tokens. One call is often traced by several spans, each inside the last."""

from collections import defaultdict

from msgspec import Struct

from crux_local.runs.spans import ModelCall
from crux_local.runs.tree import Node


class Tokens(Struct, gc=False):
    model_calls: int = 0
    input: int = 0
    output: int = 0

    def add(self, other: "Tokens") -> None:
        self.model_calls += other.model_calls
        self.input += other.input
        self.output += other.output


def count_tokens(nodes: list[Node]) -> Tokens:
    """`nodes` are in the order of the tree, parents first."""
    # For each node, the calls under it that a model span around them would repeat, and those that it would not.
    # The calls at the top of the tree are under None.
    repeated: dict[Node | None, Tokens] = defaultdict(Tokens)
    separate: dict[Node | None, Tokens] = defaultdict(Tokens)
    for node in reversed(nodes):
        model = node.span.model
        if model is None and node not in repeated and node not in separate:
            continue
        own = repeated.pop(node, None) or Tokens()
        others = separate.pop(node, None)
        if model and model.is_total:
            if others:
                own.add(others)
            separate[node.parent].add(_count_once(model, own))
            continue
        if model:
            own = _count_once(model, own)
        if node.span.facts and _starts_other_work(node):
            separate[node.parent].add(own)
        else:
            repeated[node.parent].add(own)
        if others:
            separate[node.parent].add(others)
    total = repeated[None]
    total.add(separate[None])
    return total


def _count_once(outer: ModelCall, inner: Tokens) -> Tokens:
    """The innermost spans are the requests that were sent, but the counts may be only on the span around them."""
    return Tokens(
        model_calls=inner.model_calls or 1,
        input=inner.input or outer.input_tokens or 0,
        output=inner.output or outer.output_tokens or 0,
    )


def _starts_other_work(node: Node) -> bool:
    """Whether it is a tool call or another agent, which some frameworks put under the model call that asked for it."""
    return any(fact.phase == "call" or fact.layer == "agent" for fact in node.span.facts or ())
