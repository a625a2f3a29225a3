from datetime import timedelta

import pytest

from crux_local.errors import CruxError
from crux_local.units import format_size, parse_duration, parse_size


@pytest.mark.parametrize(("text", "seconds"), [("90s", 90), ("5m", 300), (" 1.5 h", 5400), ("30d", 2_592_000)])
def test_durations(text, seconds):
    assert parse_duration(text) == timedelta(seconds=seconds)


@pytest.mark.parametrize("text", ["", "30", "0d", "-1d", "6M", "1,5h", "1e3s", "999999999999w"])
def test_a_doubtful_duration_is_refused(text):
    with pytest.raises(CruxError, match="as in 30d"):
        parse_duration(text)


@pytest.mark.parametrize(("text", "size"), [("500MB", 500_000_000), ("1.5 gb", 1_500_000_000), ("2KiB", 2048)])
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "500", "0MB", "1,000MB", "5 bananas"])
def test_a_doubtful_size_is_refused(text):
    with pytest.raises(CruxError, match="as in 500MB"):
        parse_size(text)


def test_a_size_is_shown_in_its_largest_unit():
    assert [format_size(size) for size in (0, 999, 1000, 1_540_000)] == ["0 B", "999 B", "1 kB", "1.5 MB"]
