"""A list diff for people, in the terminal and as Markdown. `diff`, `lock` and `check` share it."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import click
from rich.text import Text

from crux_local.catalog.definitions import Definition
from crux_local.catalog.diff import Change, ListDiff, Severity, word_diff
from crux_local.catalog.diff.findings import WORST_FIRST
from crux_local.catalog.diff.gate import DEFAULT_THRESHOLD, THRESHOLDS
from crux_local.cli.terminal import out, plain, state
from crux_local.privacy.inert import code_point, markdown, one_line

_CONTEXT = 40
_LONGEST_WITNESS = 600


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
    as_markdown = click.option("--markdown", "as_markdown", is_flag=True, help="Print Markdown.")
    return fail_on(as_markdown(command))


def one_format(as_json: bool, as_markdown: bool) -> None:
    if as_json and as_markdown:
        raise click.UsageError("Choose --json or --markdown, not both.")


class Entry(NamedTuple):
    severity: Severity
    subject: str
    summary: str
    changes: tuple[Change, ...] = ()
    # A label and a value for each.
    witnesses: tuple[tuple[str, Any], ...] = ()


def entries(diff: ListDiff, new: Iterable[Definition]) -> list[Entry]:
    """Worst first, without the cosmetic."""
    descriptions = {tool.name: tool.description for tool in new}
    renamed = {rename.old: f"removed, probably renamed {rename.new}" for rename in diff.renamed}
    found = [Entry(finding.severity, finding.path, finding.message) for finding in diff.findings]
    found += [Entry("breaking", name, renamed.get(name, "removed")) for name in diff.removed]
    for name in diff.added:
        text = Change("description", "text", "risky", "new text for the model", new=descriptions[name])
        found.append(Entry("risky", name, "new tool", (text,) if text.new else ()))
    for name, tool in diff.changed.items():
        witnesses = (
            ("Accepted before, rejected now", tool.witness),
            ("Ruled out before, possible now", tool.output_witness),
        )
        changes = tuple(change for change in tool.changes if change.severity != "cosmetic")
        if changes:
            proven = tuple(each for each in witnesses if each[1] is not None)
            found.append(Entry(tool.severity, name, "changed", changes, proven))
    return sorted(found, key=lambda entry: WORST_FIRST.index(entry.severity))


def tally(diff: ListDiff, found: list[Entry]) -> str:
    counts = Counter(entry.severity for entry in found)
    counts["cosmetic"] = sum(tool.severity == "cosmetic" for tool in diff.changed.values())
    return ", ".join(f"{counts[name]} {name}" for name in WORST_FIRST if counts[name]) or "no changes"


def _passages(change: Change) -> Iterator[tuple[str, str]]:
    """The word diff on one line, with long unchanged stretches cut. New text is never cut."""
    for op, text in word_diff(change.old, change.new):
        line = one_line(f"<{text}>")[1:-1]
        if op != "equal" and text.isspace() and text != " ":  # on one line, all white space looks alike
            line = "".join(f"⟨{code_point(character)}⟩" for character in text[:8]) + "…" * (len(text) > 8)
        if op == "equal" and len(line) > 3 * _CONTEXT:
            line = f"{line[:_CONTEXT].rpartition(' ')[0]} … {line[-_CONTEXT:].partition(' ')[2]}"
        yield op, line


def _witness(value: Any) -> str:
    text = json.dumps(value)
    return text if len(text) <= _LONGEST_WITNESS else f"{text[:_LONGEST_WITNESS]}… (whole with --json)"


def print_entries(found: list[Entry]) -> None:
    marks = {"equal": ("{}", "dim"), "delete": ("[-{}-]", "red"), "insert": ("{{+{}+}}", "green")}
    lines = []
    for entry in found:
        lines.append(Text("  ").join([state(entry.severity), plain(entry.subject, "bold"), plain(entry.summary)]))
        for change in entry.changes:
            parts = [state(change.severity), plain(change.path, "cyan"), plain(change.message)]
            lines.append(Text("    ") + Text("  ").join(parts))
            if change.kind == "text":
                words = [(marks[op][0].format(text), marks[op][1]) for op, text in _passages(change)]
                lines.append(Text.assemble("        ", *words))
        lines += [Text(f"    {label}: {_witness(value)}") for label, value in entry.witnesses]
    for line in lines:
        out.print(line, soft_wrap=True)


def markdown_entries(found: list[Entry]) -> Iterator[str]:
    marks = {"equal": "{}", "delete": "<del>{}</del>", "insert": "<ins>{}</ins>"}
    for entry in found:
        yield f"- **{entry.severity}** {markdown(entry.subject)}: {markdown(entry.summary)}"
        for change in entry.changes:
            line = f"  - {change.severity}, {markdown(change.path)}: {markdown(change.message)}"
            if change.kind == "text":
                words = (marks[op].format(markdown(f"({text})")[1:-1]) for op, text in _passages(change))
                line += f"<br>{''.join(words)}"
            yield line
        for label, value in entry.witnesses:
            # JSON can spell a backtick so that it does not end the code span.
            yield f"  - {label}: `" + _witness(value).replace("`", "\\u0060") + "`"
