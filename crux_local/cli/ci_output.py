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


def _details(entry: DiffItem) -> str:
    return "\n".join(line.plain for line in entry.lines())


def _explained(diagnosis: Diagnosis) -> str:
    return one_line(f"{diagnosis.summary} [{diagnosis.cause}]. {diagnosis.fix}")


def write_junit(checked: list[CheckResult], skipped: Sequence[SkippedServer], threshold: str, path: Path) -> None:
    """A suite for each server, with a case for its discovery, for each tool and for each other finding."""
    root = Element("testsuites", name="crux check")
    root.extend(_suite(each, threshold) for each in checked)
    root.extend(_skipped_suite(server) for server in skipped)
    _count_cases(root)
    indent(root)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        ElementTree(root).write(path, encoding="utf-8", xml_declaration=True)
    except OSError as error:
        raise CruxError(f"cannot write {path}: {error.strerror}") from None


def _suite(checked: CheckResult, threshold: str) -> Element:
    listed = checked.listed
    server = _xml_text(listed.id)
    seconds = f"{listed.duration_ms / 1000:.3f}"
    suite = Element("testsuite", name=server, time=seconds)

    discovery = SubElement(suite, "testcase", classname=server, name="(discovery)", time=seconds)
    notes = [_explained(warning) for warning in listed.warnings]
    if listed.diagnosis and checked.fails(threshold):
        error = SubElement(discovery, "error", type=listed.diagnosis.cause, message=_xml_text(listed.diagnosis.summary))
        error.text = _xml_text(_explained(listed.diagnosis))
    elif listed.diagnosis:
        notes.append(_explained(listed.diagnosis))
    if notes:
        SubElement(discovery, "system-out").text = _xml_text("\n".join(notes))

    by_name: dict[str, list[DiffItem]] = {}
    for entry in checked.report.entries:
        by_name.setdefault(entry.subject, []).append(entry)
    for tool in () if listed.diagnosis else listed.listing.tools:
        if not tool.hidden_by:
            by_name.setdefault(tool.definition.name, [])
    for name, entries in by_name.items():
        case = SubElement(suite, "testcase", classname=server, name=_xml_text(one_line(name)))
        details = _xml_text("\n".join(map(_details, entries)))
        failing = [entry for entry in entries if entry.fails(threshold)]
        if failing:
            SubElement(case, "failure", type=failing[0].severity, message=_xml_text(failing[0].headline)).text = details
        elif entries:
            SubElement(case, "system-out").text = details
    _count_cases(suite)
    return suite


def _skipped_suite(server: SkippedServer) -> Element:
    suite = Element("testsuite", name=_xml_text(server.id), skipped="1")
    case = SubElement(suite, "testcase", classname=_xml_text(server.id), name="(discovery)")
    SubElement(case, "skipped", message=_xml_text(server.message))
    _count_cases(suite)
    return suite


def _count_cases(parent: Element) -> None:
    for attribute, tag in (("tests", "testcase"), ("failures", "failure"), ("errors", "error")):
        parent.set(attribute, str(len(parent.findall(f".//{tag}"))))


def _xml_text(text: str) -> str:
    """XML has no spelling for most controls, or for these two noncharacters."""
    text = re.sub("[\ufffe\uffff]", lambda match: f"⟨{code_point(match[0])}⟩", visible(text))
    # Jenkins and GitLab take this in a test's output as an order to attach a file.
    return text.replace("[[ATTACHMENT|", "[ [ATTACHMENT|")


@contextmanager
def workflow_commands_stopped() -> Iterator[None]:
    """The runner obeys commands that it finds in a step's output, and a report quotes servers."""
    token = token_hex(16)
    click.echo(f"::stop-commands::{token}")
    try:
        yield
    finally:
        click.echo(f"::{token}::")


def annotations(checked: list[CheckResult], threshold: str, lock_path: Path) -> Iterator[str]:
    """Workflow commands that point at each tool in the lock. The worst come first, as GitHub shows only a few."""
    file = os.path.relpath(lock_path, os.environ.get("GITHUB_WORKSPACE") or Path.cwd()).replace(os.sep, "/")
    line_of = _lines_in_lock(lock_path)

    def annotation(level: str, server: str, tool: str | None, *, title: str, message: str) -> str:
        line = line_of.get((server, tool)) or line_of.get((server, None), 1)
        properties = f"file={_property(file)},line={line},title={_property(one_line(f'{server}: {title}')[:200])}"
        if len(message) > _LONGEST_ANNOTATION:
            message = message[:_LONGEST_ANNOTATION] + "… (the job's summary has the rest)"
        return f"::{level} {properties}::{_data(message)}"

    for each in checked:
        if each.listed.diagnosis:
            level = "error" if each.fails(threshold) else "warning"
            message = _explained(each.listed.diagnosis)
            yield annotation(level, each.listed.id, None, title="could not be listed", message=message)
    entries = [(each.listed.id, entry) for each in checked for entry in each.report.entries]
    for server, entry in sorted(entries, key=lambda pair: pair[1].harm):
        level = "error" if entry.fails(threshold) else "notice" if entry.severity == "compatible" else "warning"
        yield annotation(
            level, server, entry.subject, title=f"{entry.subject} {entry.summary}", message=_details(entry)
        )
    for each in checked:
        for warning in each.listed.warnings:
            yield annotation("warning", each.listed.id, None, title=warning.cause, message=_explained(warning))


def _lines_in_lock(path: Path) -> dict[tuple[str, str | None], int]:
    """By server and tool, with None for the server's own line. A lock that was formatted another way has none."""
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


def _data(text: str) -> str:
    return text.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A")


def _property(text: str) -> str:
    return _data(text).replace(":", "%3A").replace(",", "%2C")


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
