from textwrap import dedent

import pytest

from crux_local.project.index import ProjectIndex


@pytest.fixture
def write(tmp_path):
    def write(files):
        for name, content in files.items():
            path = tmp_path / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content if isinstance(content, bytes) else dedent(content).lstrip("\n").encode())

    return write


@pytest.fixture
def indexed(tmp_path, write):
    def indexed(files):
        write(files)
        index = ProjectIndex(tmp_path)
        index.refresh()
        return index.snapshot

    return indexed
