"""The result of `crux check` for CI systems: JUnit XML, and annotations for GitHub Actions."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from secrets import token_hex
from xml.etree.ElementTree import Element, ElementTree, SubElement, indent

import click

from crux_local.cli.check_results import CheckResult
from crux_local.cli.diff_output import DiffItem
from crux_local.errors import CruxError
from crux_local.privacy.escaping import code_point, one_line, visible
from crux_local.project.config.server import SkippedServer
from crux_local.runs.diagnosis import Diagnosis

# GitHub drops a job summary of more than 1 MiB.
_LONGEST_SUMMARY = 1_000_000
_LONGEST_ANNOTATION = 4000
# A key of the lock, as `crux lock` indents it: four spaces for a server, and eight for a tool.
_LOCK_KEY = re.compile(r'( {4}| {8})("(?:[^"\\]|\\.)*"): \{')


def write_junit(results: list[CheckResult], skipped: Sequence[SkippedServer], threshold: str, path: Path) -> None:
    """A suite for each server, with a case for its discovery, for each tool and for each other finding."""
    root = Element("testsuites", name="crux check")
    root.extend(_make_suite(result, threshold) for result in results)
    root.extend(_make_skipped_suite(server) for server in skipped)
    _count_cases(root)
    indent(root)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        ElementTree(root).write(path, encoding="utf-8", xml_declaration=True)
    except OSError as error:
        raise CruxError(f"cannot write {path}: {error.strerror}") from None


def _make_suite(result: CheckResult, threshold: str) -> Element:
    discovery = result.discovery
    server = _escape_xml(discovery.id)
    seconds = f"{discovery.duration_ms / 1000:.3f}"
    suite = Element("testsuite", name=server, time=seconds)

    discovery_case = SubElement(suite, "testcase", classname=server, name="(discovery)", time=seconds)
    notes = [_format_diagnosis(warning) for warning in discovery.warnings]
    if discovery.diagnosis and result.fails(threshold):
        error = SubElement(
            discovery_case, "error", type=discovery.diagnosis.cause, message=_escape_xml(discovery.diagnosis.summary)
        )
        error.text = _escape_xml(_format_diagnosis(discovery.diagnosis))
    elif discovery.diagnosis:
        notes.append(_format_diagnosis(discovery.diagnosis))
    if notes:
        SubElement(discovery_case, "system-out").text = _escape_xml("\n".join(notes))

    items_by_name: dict[str, list[DiffItem]] = {}
    for item in result.output.items:
        items_by_name.setdefault(item.subject, []).append(item)
    # A tool that has not changed gets a case too, which passes.
    for tool in discovery.listing.tools:
        if not discovery.diagnosis and not tool.hidden_by:
            items_by_name.setdefault(tool.definition.name, [])
    for name, items in items_by_name.items():
        case = SubElement(suite, "testcase", classname=server, name=_escape_xml(one_line(name)))
        details = _escape_xml("\n".join(map(_format_details, items)))
        failing = [item for item in items if item.fails(threshold)]
        if failing:
            failure = SubElement(case, "failure", type=failing[0].severity, message=_escape_xml(failing[0].headline))
            failure.text = details
        elif items:
            SubElement(case, "system-out").text = details
    _count_cases(suite)
    return suite


def _make_skipped_suite(server: SkippedServer) -> Element:
    suite = Element("testsuite", name=_escape_xml(server.id), skipped="1")
    case = SubElement(suite, "testcase", classname=_escape_xml(server.id), name="(discovery)")
    SubElement(case, "skipped", message=_escape_xml(server.message))
    _count_cases(suite)
    return suite


def _count_cases(parent: Element) -> None:
    for attribute, tag in (("tests", "testcase"), ("failures", "failure"), ("errors", "error")):
        parent.set(attribute, str(len(parent.findall(f".//{tag}"))))


def _escape_xml(text: str) -> str:
    """XML has no spelling for most controls, or for these two noncharacters."""
    text = re.sub("[\ufffe\uffff]", lambda match: f"⟨{code_point(match[0])}⟩", visible(text))
    # Jenkins and GitLab take this in a test's output as an order to attach a file.
    return text.replace("[[ATTACHMENT|", "[ [ATTACHMENT|")


@contextmanager
def workflow_commands_stopped() -> Iterator[None]:
    """The runner obeys commands that it finds in a step's output, and our output quotes servers."""
    token = token_hex(16)
    click.echo(f"::stop-commands::{token}")
    try:
        yield
    finally:
        click.echo(f"::{token}::")


def format_annotations(results: list[CheckResult], threshold: str, lock_path: Path) -> Iterator[str]:
    """Workflow commands that point at each tool in the lock. The worst come first, as GitHub shows only a few."""
    file = os.path.relpath(lock_path, os.environ.get("GITHUB_WORKSPACE") or Path.cwd()).replace(os.sep, "/")
    lock_lines = _find_lines_in_lock(lock_path)

    def annotation(level: str, server: str, tool: str | None, *, title: str, message: str) -> str:
        line = lock_lines.get((server, tool)) or lock_lines.get((server, None), 1)
        properties = (
            f"file={_escape_property(file)},line={line},title={_escape_property(one_line(f'{server}: {title}')[:200])}"
        )
        if len(message) > _LONGEST_ANNOTATION:
            message = message[:_LONGEST_ANNOTATION] + "… (the job's summary has the rest)"
        return f"::{level} {properties}::{_escape_message(message)}"

    for result in results:
        if result.discovery.diagnosis:
            level = "error" if result.fails(threshold) else "warning"
            message = _format_diagnosis(result.discovery.diagnosis)
            yield annotation(level, result.discovery.id, None, title="could not be listed", message=message)
    items = [(result.discovery.id, item) for result in results for item in result.output.items]
    for server, item in sorted(items, key=lambda pair: pair[1].priority):
        level = "notice" if item.severity == "compatible" else "warning"
        if item.fails(threshold):
            level = "error"
        yield annotation(
            level, server, item.subject, title=f"{item.subject} {item.summary}", message=_format_details(item)
        )
    for result in results:
        for warning in result.discovery.warnings:
            yield annotation(
                "warning", result.discovery.id, None, title=warning.cause, message=_format_diagnosis(warning)
            )


def _find_lines_in_lock(path: Path) -> dict[tuple[str, str | None], int]:
    """The line of each server and tool, with None as the tool for a server. A reformatted lock gives no lines."""
    found: dict[tuple[str, str | None], int] = {}
    server = ""
    for number, line in enumerate(path.read_text(encoding="utf-8", errors="replace").split("\n"), start=1):
        match = _LOCK_KEY.match(line)
        if match and len(match[1]) == 4:
            server = json.loads(match[2])
            found[server, None] = number
        elif match:
            found[server, json.loads(match[2])] = number
    return found


def _escape_message(text: str) -> str:
    return text.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A")


def _escape_property(text: str) -> str:
    return _escape_message(text).replace(":", "%3A").replace(",", "%2C")


def add_to_job_summary(text: str) -> None:
    """Outside GitHub Actions there is no summary, and this does nothing."""
    path = os.environ.get("GITHUB_STEP_SUMMARY")
    if not path:
        return
    content = text.encode()
    if len(content) > _LONGEST_SUMMARY:
        content = content[:_LONGEST_SUMMARY].rpartition(b"\n")[0] + b"\n\nCut short. `crux check --all` has the rest."
    try:
        with Path(path).open("ab") as summary:
            summary.write(content + b"\n")
    except OSError as error:
        raise CruxError(f"cannot write the job's summary to {path}: {error.strerror}") from None


def _format_details(item: DiffItem) -> str:
    return "\n".join(line.plain for line in item.lines())


def _format_diagnosis(diagnosis: Diagnosis) -> str:
    return one_line(f"{diagnosis.summary} [{diagnosis.cause}]. {diagnosis.fix}")
