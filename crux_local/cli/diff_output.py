"""Prints the diff of two listings, in the terminal and as Markdown. `diff`, `lock` and `check` share this.

The output opens with a summary, and then gives the changes from the worst down. Long output leaves out the less
important changes unless it is asked for all.
"""

import json
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from rich.text import Text

from crux_local.catalog.diff.results import (
    WORST_FIRST,
    Change,
    ListDiff,
    Priority,
    RankedTool,
    Severity,
    change_priority,
    failing_changes,
    rank_tools,
    reaches_threshold,
)
from crux_local.cli.terminal import joined, plain, say, state
from crux_local.privacy.escaping import code_point, escape_markdown, one_line
from crux_local.states import BAD, GOOD
from crux_local.views import words

# This much of an unchanged text is shown on each side of a change.
_CONTEXT_CHARACTERS = 40
_SPELT_OUT_SPACES = 8
_LONGEST_WITNESS = 600
# Output of up to this many lines is shown whole, and longer output is cut down to about this many.
_MOST_LINES = 40
_SHOWN_FOR_EACH_PRIORITY = 3
_SHOWN_CHANGES_OF_A_TOOL = 5
_NAMED_IN_SUMMARY = 12
_TERMINAL_FORMATS = {"equal": "{}", "delete": "[-{}-]", "insert": "{{+{}+}}"}
_TERMINAL_STYLES = {"equal": "dim", "delete": BAD.colour, "insert": GOOD.colour}
_MARKDOWN_FORMATS = {"equal": "{}", "delete": "<del>{}</del>", "insert": "<ins>{}</ins>"}
_HEADINGS = {
    Priority.SUSPICIOUS_TEXT: "Hidden or suspicious text",
    Priority.ESCAPED_RULE: "Escapes one of your rules",
    Priority.NOT_PORTABLE: "Refused by a model provider",
    Priority.REMOVED: "Removed or renamed",
    Priority.BREAKS_CALLERS: "Breaks callers",
    Priority.NEEDS_DEFAULT: "Breaks callers unless the server fills in a default",
    Priority.RUNS_CODE: "New, and may run code",
    Priority.UNSETTLED: "May break callers",
    Priority.LESS_SAFE: "Says that it is less safe",
    Priority.NEW_TOOL: "New",
    Priority.OTHER_RISK: "Other risks",
    Priority.NEW_TEXT: "New text for the model",
    Priority.NEW_TITLE: "New title",
    Priority.COMPATIBLE: "Compatible",
}


class LabelledWitness(NamedTuple):
    label: str
    value: Any

    @property
    def text(self) -> str:
        text = json.dumps(self.value)
        return text if len(text) <= _LONGEST_WITNESS else f"{text[:_LONGEST_WITNESS]}… (whole with --json)"


class DiffItem(NamedTuple):
    """One tool, or one finding about the list or the rules."""

    priority: Priority
    severity: Severity
    subject: str
    summary: str
    changes: tuple[Change, ...] = ()
    witnesses: tuple[LabelledWitness, ...] = ()
    former_name: str | None = None

    @property
    def name_in_summary(self) -> str:
        """A renamed tool is also given the name that its callers know."""
        return f"{self.former_name} → {self.subject}" if self.former_name else self.subject

    @property
    def line_count(self) -> int:
        return 1 + len(self.witnesses) + sum(2 if change.kind == "text" else 1 for change in self.changes)

    @property
    def headline(self) -> str:
        worst = f": {self.changes[0].path} {self.changes[0].message}" if self.changes else ""
        return one_line(self.summary + worst)

    def fails(self, threshold: str) -> bool:
        return reaches_threshold(self.severity, threshold) or bool(failing_changes(self.changes, threshold))

    def lines(self) -> Iterator[Text]:
        yield joined("  ", [state(self.severity), plain(self.subject, "bold"), plain(self.summary)])
        for change in self.changes:
            cells = [state(change.severity), plain(change.path, "cyan"), plain(_describe_change(change))]
            yield Text("    ") + joined("  ", cells)
            if change.kind == "text":
                parts = [
                    (_TERMINAL_FORMATS[operation].format(text), _TERMINAL_STYLES[operation])
                    for operation, text in _format_word_diff(change)
                ]
                yield Text.assemble("        ", *parts)
        for witness in self.witnesses:
            yield Text(f"    {witness.label}: {witness.text}")

    def markdown_lines(self) -> Iterator[str]:
        yield f"- **{self.severity}** {escape_markdown(self.subject)}: {escape_markdown(self.summary)}"
        for change in self.changes:
            line = f"  - {change.severity}, {escape_markdown(change.path)}: {escape_markdown(_describe_change(change))}"
            if change.kind == "text":
                line += "<br>"
                for operation, text in _format_word_diff(change):
                    line += _MARKDOWN_FORMATS[operation].format(escape_with_spaces(text))
            yield line
        for witness in self.witnesses:
            # JSON can spell a backtick so that it does not end the code span.
            yield f"  - {witness.label}: `" + witness.text.replace("`", "\\u0060") + "`"


class DiffOutput:
    def __init__(self, diff: ListDiff) -> None:
        items = [_make_finding_item(finding) for finding in diff.findings]
        items += [_make_tool_item(tool) for tool in rank_tools(diff)]
        self._count_by_severity = Counter(item.severity for item in items)
        # The worst come first. Cosmetic changes are only counted.
        self.items = sorted((item for item in items if item.severity != "cosmetic"), key=lambda item: item.priority)

    @property
    def counts(self) -> str:
        counts = [f"{self._count_by_severity[name]} {name}" for name in WORST_FIRST if self._count_by_severity[name]]
        return ", ".join(counts) or "no changes"

    def summary(self) -> Iterator[tuple[str, str]]:
        """A heading for each priority, with the tools whose worst change has that priority."""
        if len(self.items) < 2:
            return
        for priority, heading in _HEADINGS.items():
            names = [item.name_in_summary for item in self.items if item.priority == priority]
            more = f" and {len(names) - _NAMED_IN_SUMMARY} more" if len(names) > _NAMED_IN_SUMMARY else ""
            if names:
                yield heading, ", ".join(names[:_NAMED_IN_SUMMARY]) + more

    def select_most_important(self) -> list[DiffItem]:
        """All items if they are few. Otherwise the worst changes of the first few tools of each priority."""
        if _count_lines(self.items) <= _MOST_LINES:
            return self.items
        shown: list[DiffItem] = []
        count_by_priority: Counter[Priority] = Counter()
        lines_left = _MOST_LINES
        for item in self.items:
            count_by_priority[item.priority] += 1
            has_room = lines_left > 0 and count_by_priority[item.priority] <= _SHOWN_FOR_EACH_PRIORITY
            # An attack must not be able to hide behind a crowd of other changes.
            if has_room or item.priority <= Priority.ESCAPED_RULE:
                shown.append(_shorten(item))
                lines_left -= shown[-1].line_count
        return shown

    def print_summary(self) -> None:
        for heading, names in self.summary():
            say(Text(f"  {heading}: ") + plain(names, "bold"))

    def print_items(self, *, show_all: bool) -> None:
        shown = self.items if show_all else self.select_most_important()
        if shown:
            say()
            say(Text("\n").join(line for item in shown for line in item.lines()))
        if shown != self.items:
            say(f"… and {self._describe_left_out(shown)}. Add --all to see everything.", "dim")

    def markdown_lines(self, *, show_all: bool) -> Iterator[str]:
        summary = [f"| {heading} | {escape_markdown(names)} |" for heading, names in self.summary()]
        if summary:
            yield from ("", "| Worst change | Tools |", "|---|---|", *summary)
        shown = self.items if show_all else self.select_most_important()
        if shown:
            yield ""
            yield from (line for item in shown for line in item.markdown_lines())
        if shown != self.items:
            yield from ("", f"<details><summary>Everything, with {self._describe_left_out(shown)}</summary>", "")
            yield from (line for item in self.items for line in item.markdown_lines())
            yield from ("", "</details>")

    def _describe_left_out(self, shown: list[DiffItem]) -> str:
        return words.counted(_count_changes(self.items) - _count_changes(shown), "more change")


def _count_lines(items: list[DiffItem]) -> int:
    return sum(item.line_count for item in items)


def _count_changes(items: list[DiffItem]) -> int:
    return sum(len(item.changes) or 1 for item in items)


def _shorten(item: DiffItem) -> DiffItem:
    """The item with only its worst few changes. A new tool keeps its description, which says what the tool is."""
    last_priority = max(item.priority, Priority.LESS_SAFE)
    worst = [change for change in item.changes if change_priority(change) <= last_priority][:_SHOWN_CHANGES_OF_A_TOOL]
    new_description = [change for change in item.changes if change.path == "description" and change.old is None]
    kept = [change for change in item.changes if change.suspicious or change in worst or change in new_description]
    return item._replace(changes=tuple(kept) or item.changes[:1])


def _make_finding_item(finding: Change) -> DiffItem:
    return DiffItem(change_priority(finding), finding.severity, subject=finding.path, summary=_describe_change(finding))


def _make_tool_item(tool: RankedTool) -> DiffItem:
    summaries = {"added": "new tool", "renamed": f"probably renamed from {tool.former_name}"}
    item = DiffItem(tool.priority, tool.severity, subject=tool.name, summary=summaries.get(tool.kind, tool.kind))
    if tool.kind == "renamed":
        item = item._replace(former_name=tool.former_name)
    if tool.diff is None:
        return item
    witnesses = (
        LabelledWitness(tool.diff.witness_label, tool.diff.witness),
        LabelledWitness("Ruled out before, possible now", tool.diff.output_witness),
    )
    return item._replace(
        changes=tuple(change for change in tool.diff.changes if change.severity != "cosmetic"),
        witnesses=tuple(witness for witness in witnesses if witness.value is not None),
    )


def _describe_change(change: Change) -> str:
    return f"{change.message} [not_portable]" if change.kind == "not_portable" else change.message


def _format_word_diff(change: Change) -> Iterator[tuple[str, str]]:
    """Each part of a text's word diff, with what happened to it. Long unchanged parts are cut, but never new text."""
    for operation, text in change.word_diff():
        # The brackets keep the spaces at either end.
        line = one_line(f"<{text}>")[1:-1]
        if operation != "equal" and text.isspace() and text != " ":
            # On one line all white space looks alike, so it is spelt out.
            line = "".join(f"⟨{code_point(character)}⟩" for character in text[:_SPELT_OUT_SPACES])
            if len(text) > _SPELT_OUT_SPACES:
                line += "…"
        if operation == "equal" and len(line) > 3 * _CONTEXT_CHARACTERS:
            head = line[:_CONTEXT_CHARACTERS].rpartition(" ")[0]
            tail = line[-_CONTEXT_CHARACTERS:].partition(" ")[2]
            line = f"{head} … {tail}"
        yield operation, line


def escape_with_spaces(text: str) -> str:
    """Escapes the text for Markdown. The brackets keep the spaces at either end, which would be stripped."""
    return escape_markdown(f"({text})")[1:-1]
