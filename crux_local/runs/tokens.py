"""Counts a run's model calls and tokens. One call is often traced by several spans, each inside the last."""

from collections import defaultdict

from msgspec import Struct

from crux_local.runs.spans import ModelCall
from crux_local.runs.tree import Node


class Tokens(Struct):
    model_calls: int = 0
    input: int = 0
    output: int = 0

    def add(self, other: "Tokens") -> None:
        self.model_calls += other.model_calls
        self.input += other.input
        self.output += other.output


def _counted_once(outer: ModelCall, inner: Tokens) -> Tokens:
    """The innermost spans are the requests that were sent, but the counts may be only on the span around them."""
    return Tokens(
        model_calls=inner.model_calls or 1,
        input=inner.input or outer.input_tokens or 0,
        output=inner.output or outer.output_tokens or 0,
    )


def _starts_other_work(node: Node) -> bool:
    """A tool call or another agent, which some frameworks put under the model call that asked for it."""
    span = node.span
    return any(fact.phase == "call" or fact.layer == "agent" for fact in span.facts or ())


def count_tokens(nodes: list[Node]) -> Tokens:
    """`nodes` are in the order of the tree, parents first."""
    # For each node, the calls under it that a model span around them would repeat, and those that it would not.
    wrapped: dict[int, Tokens] = defaultdict(Tokens)
    separate: dict[int, Tokens] = defaultdict(Tokens)
    for node in reversed(nodes):
        model = node.span.model
        if model is None and id(node) not in wrapped:
            continue
        own, others = wrapped.pop(id(node), Tokens()), separate.pop(id(node), Tokens())
        if model and not model.is_total:
            own = _counted_once(model, own)
        if (model and model.is_total) or _starts_other_work(node):
            others.add(own)
            own = Tokens()
            if model and model.is_total:
                others = _counted_once(model, others)
        wrapped[id(node.parent)].add(own)
        separate[id(node.parent)].add(others)
    total = wrapped[id(None)]
    total.add(separate[id(None)])
    return total
