import pytest
from click.testing import CliRunner

from crux_local.cli import main
from tests.support.local import local, new_local

__all__ = ["local", "new_local"]


@pytest.fixture
def crux():
    """Runs a command on the database of a `Local`."""

    def run(local, *arguments, **options):
        words = [*map(str, arguments), "--db", str(local.path)]
        return CliRunner().invoke(main, words, catch_exceptions=False, **options)

    return run
