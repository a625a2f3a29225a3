"""The benchmarks are too slow to run here. These tests keep them importable, and check how they write their page."""

import re
from importlib import import_module

import pytest

from benchmarks import PARTS
from benchmarks.tables import DOCUMENT, replace_section, seconds_row


def test_every_part_can_be_imported_and_has_a_place_in_the_page():
    assert all(import_module(f"benchmarks.{part}").measure for part in PARTS)
    markers = re.findall(r"<!-- (\w+) -->", DOCUMENT.read_text())
    assert sorted(markers[::2]) == sorted(["machine", *PARTS])
    assert set(markers[1::2]) == {"end"}


def test_only_the_named_section_is_rewritten(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("Before\n<!-- a -->\nold a\n<!-- end -->\nBetween\n<!-- b -->\nold b\n<!-- end -->\n")
    replace_section(page, "a", "new a")
    assert page.read_text() == "Before\n<!-- a -->\nnew a\n\n<!-- end -->\nBetween\n<!-- b -->\nold b\n<!-- end -->\n"
    with pytest.raises(ValueError, match="<!-- c -->"):
        replace_section(page, "c", "new c")


def test_a_missed_target_is_bold():
    assert seconds_row("Start", 0.5, target=1) == ["Start", "0.50 s", "1 s"]
    assert seconds_row("Start", 1.5, target=1) == ["Start", "**1.50 s**", "1 s"]
