import re
from collections import defaultdict
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "crux_local"


def test_no_two_classes_share_a_name():
    """A search for a class's name should find one class. A leading underscore makes no difference to a search."""
    files_by_name = defaultdict(list)
    for file in PACKAGE.rglob("*.py"):
        for name in re.findall(r"^ *class _*(\w+)[(:\[]", file.read_text(encoding="utf-8"), re.MULTILINE):
            files_by_name[name].append(file.relative_to(PACKAGE).as_posix())

    assert files_by_name["Reader"] == ["views/reader.py"]
    assert {name: files for name, files in files_by_name.items() if len(files) > 1} == {}
