"""A list diff for people, in the terminal and as Markdown. `diff`, `lock` and `check` share it.

A report opens with a summary, and then gives the changes by harm. A long one leaves out the less harmful until asked.
"""

import json
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import click
from rich.text import Text

from crux_local.catalog.diff.results import (
    DEFAULT_THRESHOLD,
    THRESHOLDS,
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
from crux_local.cli.terminal import out, plain, state
from crux_local.privacy.escaping import code_point, escape_markdown, one_line
from crux_local.views import words

_CONTEXT = 40
_LONGEST_WITNESS = 600
# A report of up to this many lines is shown whole, and a longer one is cut down to about this many.
_SHORT_REPORT = 40
_SHOWN_FOR_EACH_HARM = 3
_NAMED_IN_SUMMARY = 12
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


def _threshold(_context: click.Context, _option: click.Parameter, levels: str) -> str:
    names = [name.strip() for name in levels.split(",")]
    if not set(names) <= set(THRESHOLDS):
        raise click.BadParameter(f"choose from {', '.join(THRESHOLDS)}")
    return max(names, key=THRESHOLDS.index)


def report_options(command: Callable[..., None]) -> Callable[..., None]:
    fail_on = click.option(
        "--fail-on",
        default=DEFAULT_THRESHOLD,
        metavar="LEVEL",
        callback=_threshold,
        help="Exit 1 at this level or worse: breaking, unknown, risky (the default) or compatible. Or never.",
    )
    show_all = click.option("--all", "show_all", is_flag=True, help="Show every change, and not only the most harmful.")
    as_markdown = click.option("--markdown", "as_markdown", is_flag=True, help="Print Markdown.")
    return fail_on(show_all(as_markdown(command)))


def one_format(**chosen: bool) -> None:
    """Takes whether each format's option was given, by the option's name."""
    given = [f"--{name}" for name, is_given in chosen.items() if is_given]
    if len(given) > 1:
        raise click.UsageError(f"Choose {given[0]} or {given[1]}, not both.")


class LabelledWitness(NamedTuple):
    label: str
    value: Any

    @property
    def text(self) -> str:
        text = json.dumps(self.value)
        return text if len(text) <= _LONGEST_WITNESS else f"{text[:_LONGEST_WITNESS]}… (whole with --json)"


class DiffItem(NamedTuple):
    """One tool, or one finding about the list or the rules."""

    harm: Priority
    severity: Severity
    subject: str
    summary: str
    changes: tuple[Change, ...] = ()
    witnesses: tuple[LabelledWitness, ...] = ()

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
        marks = {"equal": ("{}", "dim"), "delete": ("[-{}-]", "red"), "insert": ("{{+{}+}}", "green")}
        yield Text("  ").join([state(self.severity), plain(self.subject, "bold"), plain(self.summary)])
        for change in self.changes:
            parts = [state(change.severity), plain(change.path, "cyan"), plain(_message(change))]
            yield Text("    ") + Text("  ").join(parts)
            if change.kind == "text":
                passages = [(marks[op][0].format(text), marks[op][1]) for op, text in _passages(change)]
                yield Text.assemble("        ", *passages)
        for witness in self.witnesses:
            yield Text(f"    {witness.label}: {witness.text}")

    def markdown_lines(self) -> Iterator[str]:
        marks = {"equal": "{}", "delete": "<del>{}</del>", "insert": "<ins>{}</ins>"}
        yield f"- **{self.severity}** {escape_markdown(self.subject)}: {escape_markdown(self.summary)}"
        for change in self.changes:
            line = f"  - {change.severity}, {escape_markdown(change.path)}: {escape_markdown(_message(change))}"
            if change.kind == "text":
                # The brackets keep the spaces at either end of a passage.
                passages = (marks[op].format(escape_markdown(f"({text})")[1:-1]) for op, text in _passages(change))
                line += f"<br>{''.join(passages)}"
            yield line
        for witness in self.witnesses:
            # JSON can spell a backtick so that it does not end the code span.
            yield f"  - {witness.label}: `" + witness.text.replace("`", "\\u0060") + "`"


class DiffOutput:
    def __init__(self, diff: ListDiff) -> None:
        entries = [_finding_entry(finding) for finding in diff.findings]
        entries += [_tool_entry(tool) for tool in rank_tools(diff)]
        self._counts = Counter(entry.severity for entry in entries)
        # The most harmful first, without the cosmetic.
        self.entries = sorted((each for each in entries if each.severity != "cosmetic"), key=lambda each: each.harm)

    @property
    def tally(self) -> str:
        counts = [f"{self._counts[name]} {name}" for name in WORST_FIRST if self._counts[name]]
        return ", ".join(counts) or "no changes"

    def summary(self) -> Iterator[tuple[str, str]]:
        """A heading for each kind of harm, with the tools whose worst change is of that kind."""
        if len(self.entries) < 2:
            return
        for harm, heading in _HEADINGS.items():
            names = [entry.subject for entry in self.entries if entry.harm == harm]
            more = f" and {len(names) - _NAMED_IN_SUMMARY} more" if len(names) > _NAMED_IN_SUMMARY else ""
            if names:
                yield heading, ", ".join(names[:_NAMED_IN_SUMMARY]) + more

    def most_harmful(self) -> list[DiffItem]:
        """Every entry of a short report. Of a long one, the worst changes of the first few tools with each harm."""
        if _line_count(self.entries) <= _SHORT_REPORT:
            return self.entries
        shown: list[DiffItem] = []
        by_harm: Counter[Priority] = Counter()
        room = _SHORT_REPORT
        for entry in self.entries:
            by_harm[entry.harm] += 1
            has_room = room > 0 and by_harm[entry.harm] <= _SHOWN_FOR_EACH_HARM
            # An attack must not be able to hide behind a crowd of other changes.
            if has_room or entry.harm <= Priority.ESCAPED_RULE:
                shown.append(_shortened(entry))
                room -= shown[-1].line_count
        return shown

    def print_summary(self) -> None:
        for heading, names in self.summary():
            out.print(Text(f"  {heading}: ") + plain(names, "bold"), soft_wrap=True)

    def print_entries(self, *, show_all: bool) -> None:
        shown = self.entries if show_all else self.most_harmful()
        if shown:
            out.print()
            out.print(Text("\n").join(line for entry in shown for line in entry.lines()), soft_wrap=True)
        if shown != self.entries:
            out.print(f"… and {self._left_out(shown)}. Add --all to see everything.", style="dim", soft_wrap=True)

    def markdown_lines(self, *, show_all: bool) -> Iterator[str]:
        summary = [f"| {heading} | {escape_markdown(names)} |" for heading, names in self.summary()]
        if summary:
            yield from ("", "| Worst change | Tools |", "|---|---|", *summary)
        shown = self.entries if show_all else self.most_harmful()
        if shown:
            yield ""
            yield from (line for entry in shown for line in entry.markdown_lines())
        if shown != self.entries:
            yield from ("", f"<details><summary>Everything, with {self._left_out(shown)}</summary>", "")
            yield from (line for entry in self.entries for line in entry.markdown_lines())
            yield from ("", "</details>")

    def _left_out(self, shown: list[DiffItem]) -> str:
        return words.counted(_change_count(self.entries) - _change_count(shown), "more change")


def _line_count(entries: list[DiffItem]) -> int:
    return sum(entry.line_count for entry in entries)


def _change_count(entries: list[DiffItem]) -> int:
    return sum(len(entry.changes) or 1 for entry in entries)


def _shortened(entry: DiffItem) -> DiffItem:
    """With its worst few changes. A new tool keeps its description, which says what the tool is."""
    least_harm = max(entry.harm, Priority.LESS_SAFE)
    worst = [change for change in entry.changes if change_priority(change) <= least_harm][:5]
    kept = [
        change
        for change in entry.changes
        if change.suspicious or change in worst or (change.path == "description" and change.old is None)
    ]
    return entry._replace(changes=tuple(kept) or entry.changes[:1])


def _finding_entry(finding: Change) -> DiffItem:
    return DiffItem(change_priority(finding), finding.severity, subject=finding.path, summary=_message(finding))


def _tool_entry(tool: RankedTool) -> DiffItem:
    summaries = {"added": "new tool", "renamed": f"probably renamed from {tool.former_name}"}
    entry = DiffItem(tool.priority, tool.severity, subject=tool.name, summary=summaries.get(tool.kind, tool.kind))
    if tool.diff is None:
        return entry
    witnesses = (
        LabelledWitness(tool.diff.witness_label, tool.diff.witness),
        LabelledWitness("Ruled out before, possible now", tool.diff.output_witness),
    )
    return entry._replace(
        changes=tuple(change for change in tool.diff.changes if change.severity != "cosmetic"),
        witnesses=tuple(witness for witness in witnesses if witness.value is not None),
    )


def _message(change: Change) -> str:
    return f"{change.message} [not_portable]" if change.kind == "not_portable" else change.message


def _passages(change: Change) -> Iterator[tuple[str, str]]:
    """The word diff on one line, with long unchanged stretches cut. New text is never cut."""
    for op, text in change.word_diff():
        line = one_line(f"<{text}>")[1:-1]
        if op != "equal" and text.isspace() and text != " ":  # on one line, all white space looks alike
            line = "".join(f"⟨{code_point(character)}⟩" for character in text[:8]) + "…" * (len(text) > 8)
        if op == "equal" and len(line) > 3 * _CONTEXT:
            line = f"{line[:_CONTEXT].rpartition(' ')[0]} … {line[-_CONTEXT:].partition(' ')[2]}"
        yield op, line
