"""One tool in the terminal, for `crux catalog SERVER TOOL`."""

from rich.padding import Padding
from rich.text import Text

from crux_local.catalog.parameters import Parameter
from crux_local.cli.terminal import out, plain, state, table
from crux_local.privacy.escaping import reveal_hidden_messages, visible
from crux_local.views.tool import ToolDetail

_DEEPEST_INDENT = 10


def print_tool(tool: ToolDetail) -> None:
    heading = [plain(f"{tool.server} / {tool.name}", "bold"), state(tool.availability)]
    if tool.used_by:
        heading.append(plain(f"used by {', '.join(tool.used_by)}"))
    out.print(Text(" · ").join(heading), soft_wrap=True)
    if tool.why_missing:
        out.print(plain(tool.why_missing), soft_wrap=True)
    for refusal in tool.refusals:
        problem = f"{refusal.refused_by} will refuse it: {refusal.path} {refusal.problem}. {refusal.fix}."
        out.print(state("risky", "not_portable:") + " " + plain(problem), soft_wrap=True)
    if tool.description:
        out.print(Padding(Text(visible(reveal_hidden_messages(tool.description))), (1, 0, 0, 2), expand=False))
    if tool.parameters:
        _print_rows("PARAMETER", tool.parameters)
    else:
        out.print("\nIt declares no parameters." if tool.has_schema else "\nNo schema was reported.")
    if tool.output_fields:
        _print_rows("RESULT FIELD", tool.output_fields)


def _print_rows(heading: str, rows: list[Parameter]) -> None:
    shown = table(heading, "TYPE", "DESCRIPTION")
    for row in rows:
        name = plain(row.name, "bold" if row.kind == "property" else "dim")
        if row.required:
            name += Text(" (required)")
        notes = [
            plain(reveal_hidden_messages(row.description or "")),
            plain(reveal_hidden_messages("; ".join(row.rules)), "dim"),
        ]
        indented = Padding(name, (0, 0, 0, 2 * min(row.depth, _DEEPEST_INDENT)), expand=False)
        shown.add_row(indented, plain(row.type, "cyan"), Text("\n").join(note for note in notes if note))
    out.line()
    out.print(shown)
