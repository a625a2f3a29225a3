"""Counts, times, states and changes in the words that pages, terminals and exports share.

Commands that only need to count import this too, so it must not import the other views.
"""

import re
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from crux_local.catalog.diff.results import Change
    from crux_local.catalog.discoveries import ConnectionDifference
    from crux_local.views.server_state import SinceItWorked

# Values are never kept, so a rotated token or an edited variable cannot be seen.
NOTHING_CHANGED = "Nothing recorded has changed; values are not compared."
# Any other state is its own word.
_STATE_WORDS = {
    "error": "failed",
    "partly_failed": "partly failed",
    "never_observed": "never observed",
    "unknown": "not reported",
    "unset": "no status",
}
_SECONDS_A_DAY = 86_400
# A single word before one of these is the name of a tool, a server or a setting, as in "crm is not connected".
_BEGINS_WITH_A_NAME = re.compile(r"(?!(it|that|there|this) )\S+ (and|cannot|has|is|needs) ")


def state_word(state: str) -> str:
    return _STATE_WORDS.get(state, state)


def cause_word(cause: str | None) -> str:
    if cause is None or cause == "unknown":
        return "no cause reported"
    return cause.replace("_", " ")


def sentence(clause: str) -> str:
    """The clause with a capital letter and a full stop. A name, or code like `env.TOKEN`, keeps its case."""
    first_word = clause.partition(" ")[0]
    if first_word.isalpha() and first_word.islower() and not _BEGINS_WITH_A_NAME.match(clause):
        clause = clause[0].upper() + clause[1:]
    return clause.rstrip(".") + "."


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def first_few(texts: Sequence[str], most: int) -> list[str]:
    """The first texts, followed by "and 3 more" if some were left out."""
    left_out = len(texts) - most
    return [*texts[:most], f"and {left_out:,} more"] if left_out > 0 else list(texts)


def percent(share: float) -> str:
    """Only none at all is 0%, and only all is 100%."""
    if 0 < share < 0.001:
        return "<0.1%"
    if 0.999 < share < 1:
        return ">99.9%"
    return f"{100 * share:.1f}".removesuffix(".0") + "%"


def duration(milliseconds: float | None) -> str:
    if milliseconds is None:
        return "–"
    if milliseconds < 1:
        return f"{milliseconds:.2f} ms"
    if milliseconds < 10:
        return f"{milliseconds:.1f} ms"
    if milliseconds < 999.5:
        return f"{milliseconds:.0f} ms"
    seconds = milliseconds / 1000
    if seconds < 59.95:
        return f"{seconds:.1f}".removesuffix(".0") + " s"
    minutes, rest = divmod(round(seconds), 60)
    parts = {"min": minutes, "s": rest} if minutes < 60 else {"h": minutes // 60, "min": minutes % 60}
    return " ".join(f"{amount} {unit}" for unit, amount in parts.items() if amount)


def relative_time(moment: datetime) -> str:
    ahead = (moment - datetime.now(UTC)).total_seconds()
    if -10 < ahead < 1:
        return "just now"
    seconds = int(abs(ahead))
    if seconds >= 2 * _SECONDS_A_DAY:
        amount = counted(seconds // _SECONDS_A_DAY, "day")
    elif seconds >= 3600:
        amount = f"{seconds // 3600} h"
    elif seconds >= 60:
        amount = f"{seconds // 60} min"
    else:
        amount = f"{seconds} s"
    return f"in {amount}" if ahead > 0 else f"{amount} ago"


def exact_time(moment: datetime) -> str:
    return moment.astimezone().isoformat(" ", "milliseconds")


def clock_time(moment: datetime) -> str:
    return moment.astimezone().strftime("%Y-%m-%d %H:%M:%S")


def short_fingerprint(fingerprint: str) -> str:
    return fingerprint.removeprefix("sha256:")[:10]


def describe_change(change: "Change") -> str:
    """The words to put after the change's path, so without the name that the path ends in."""
    return change.message.removeprefix(f"{change.path.rpartition('.')[2]} ")


def describe_difference(difference: "ConnectionDifference") -> str:
    return difference.what if difference.old is None else f"{difference.what} {difference.old} → {difference.new}"


def since_it_worked(since: "SinceItWorked", format_time: Callable[[datetime], str] = relative_time) -> str:
    changes = "; ".join(map(describe_difference, since.differences))
    return f"Last worked {format_time(since.at)}. " + (f"Since then: {changes}." if changes else NOTHING_CHANGED)
