"""The form that calls a tool: its fields, and what it begins with when it repeats a call."""

import json
from secrets import token_hex

from msgspec import Struct, field, to_builtins

from crux_local.catalog.availability import ToolState
from crux_local.catalog.form import FormField, form_fields
from crux_local.errors import CruxError, NotFound
from crux_local.privacy.escaping import INVISIBLE
from crux_local.runs.arguments import ArgumentPath, RepeatableArguments, parse_object, path_text
from crux_local.runs.call_values import CallValue
from crux_local.views.call_detail import (
    ArgumentError,
    CallDetail,
    CallTarget,
    find_argument_errors,
    find_call,
    find_remote_name,
)
from crux_local.views.consumers import explain_missing_tool, find_offers
from crux_local.views.reader import Reader
from crux_local.views.server_state import read_server_state


class CallForm(Struct):
    target: CallTarget
    # The first field stands for the arguments as a whole.
    fields: list[FormField]
    has_schema: bool
    in_catalog: bool
    # Why the call is likely to be refused, as when a rule of the config hides the tool.
    why_missing: str | None
    # The arguments that the form begins with, as JSON.
    arguments: str = "{}"
    # The call that it repeats. The next two fields are as in `RepeatableArguments`.
    original: CallDetail | None = None
    to_type: list[ArgumentPath] = []
    has_values: bool = True
    # Sending the form twice with this id makes one call.
    id: str = field(default_factory=lambda: token_hex(12))

    @property
    def fields_json(self) -> str:
        return json.dumps(to_builtins(self.fields), separators=(",", ":"))

    @property
    def to_type_json(self) -> str:
        return json.dumps(self.to_type)

    @property
    def names_to_type(self) -> list[str]:
        return [path_text(path) for path in self.to_type]

    @property
    def arguments_to_edit(self) -> str:
        """The same JSON, with each invisible character as an escape. A carriage return is only ever white space."""
        return INVISIBLE.sub(lambda match: json.dumps(match[0])[1:-1], self.arguments.replace("\r", ""))


class ArgumentCheck(Struct):
    argument_errors: list[ArgumentError] = []
    # Why the text cannot be sent at all.
    problem: str | None = None


def _find_tool(reader: Reader, target: CallTarget) -> ToolState | None:
    remote = find_remote_name(reader, target.server, target.tool)
    return None if remote is None else read_server_state(reader, target.server).tools[remote]


def call_form(reader: Reader, target: CallTarget) -> CallForm:
    if target.server not in reader.declared.configured:
        raise NotFound(f"{target.server!r} is not a server in the config, so its tools cannot be called from here")
    tool = _find_tool(reader, target)
    definition = tool.listed.definition if tool and tool.listed else None

    def read_schema() -> tuple[list[FormField], bool]:
        schema = reader.definition(definition).input_schema if definition else None
        return form_fields(schema), schema is not None

    fields, has_schema = reader.cache_by_content(("form", definition), read_schema)
    # A call goes by the config's rules, whatever other consumers make of the tool. The config's offer is the first.
    why_missing = explain_missing_tool(tool, find_offers(reader, target.server)[tool.remote][:1]) if tool else None
    return CallForm(target, fields, has_schema, in_catalog=tool is not None, why_missing=why_missing)


def find_call_to_repeat(
    reader: Reader, span: str, run_id: str = ""
) -> tuple[CallDetail, CallTarget, RepeatableArguments]:
    original = find_call(reader, span, run_id)
    if original.target is None:
        why = (
            f"its server, {original.server!r}, is not in the config. Name the file that has it with --config"
            if original.server
            else "its spans name no server, and no single server of the config is known to have its tool. "
            "`crux discover` would tell"
        )
        raise CruxError(f"that call cannot be run again: {why}")
    return original, original.target, RepeatableArguments.from_recorded(original.arguments or CallValue())


def repeat_form(reader: Reader, span: str, run_id: str) -> CallForm:
    original, target, repeatable = find_call_to_repeat(reader, span, run_id)
    form = call_form(reader, target)
    form.original = original
    form.to_type = repeatable.to_type
    form.has_values = repeatable.has_values
    form.arguments = json.dumps(repeatable.known, indent=2, ensure_ascii=False)
    return form


def check_arguments(reader: Reader, target: CallTarget, text: str) -> ArgumentCheck:
    try:
        arguments = parse_object(text)
    except CruxError as error:
        return ArgumentCheck(problem=str(error))
    tool = _find_tool(reader, target)
    if tool is None or tool.listed is None:
        return ArgumentCheck()
    return ArgumentCheck(find_argument_errors(reader, tool.listed.definition, arguments))
