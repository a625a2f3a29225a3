import random
import re

from crux_local.views.charts import FEWEST_BARS, MOST_BARS, histogram
from tests.support.spans import Span

SECOND = 10**9
NOW = 1_800_000_000 * SECOND


def test_the_first_and_last_bars_have_data_for_any_range_from_a_minute_to_years():
    chance = random.Random(1)
    for _ in range(500):
        newest = NOW + chance.randrange(86_400 * SECOND)
        oldest = newest - int(10 ** chance.uniform(1.8, 8) * SECOND)
        buckets = histogram([(newest, False, None), (oldest, True, None)]).buckets
        assert FEWEST_BARS <= len(buckets) <= MOST_BARS
        assert (buckets[0].failures, buckets[-1].count) == (1, 1)


def test_a_single_point_is_the_last_of_the_fewest_bars():
    buckets = histogram([(NOW, False, None)]).buckets
    assert [bucket.count for bucket in buckets] == [0] * (FEWEST_BARS - 1) + [1]


def test_the_two_ends_of_a_short_range_long_ago_read_differently(site):
    site.send(Span("first"), Span("second", start=5000))
    axis = site.page("/").partition('class="axis"')[2]
    start, end, *_ = re.findall(r">([^<]+)</time>", axis)
    assert start < end
