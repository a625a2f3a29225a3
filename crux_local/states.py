"""How each state of a run, step, server, tool or change looks, in the terminal and on the pages."""

from typing import NamedTuple


class Tone(NamedTuple):
    """The look of a group of states. A colour never stands alone: it always comes with a mark or an icon."""

    # On a page, this is the class in static/app.css and the icon in templates/parts/icons.html.
    name: str
    # In a terminal, these are a character and one of Rich's colours.
    mark: str
    colour: str


GOOD = Tone("good", "✓", "green")
BAD = Tone("bad", "✕", "red")
BLOCKED = Tone("blocked", "⊘", "magenta")
WARNING = Tone("warning", "!", "yellow")
WAITING = Tone("waiting", "!", "yellow")
RUNNING = Tone("running", "…", "cyan")
INACTIVE = Tone("inactive", "–", "dim")
NEUTRAL = Tone("neutral", "–", "dim")

_STATES_BY_TONE = {
    GOOD: ("ok", "active", "connected", "compatible", "approved", "answered", "offered", "matches"),
    BAD: ("error", "failed", "invalid", "breaking", "differs"),
    BLOCKED: ("blocked", "denied"),
    WARNING: ("degraded", "stale", "risky", "withheld", "partly_failed"),
    WAITING: ("pending", "suspended", "waiting"),
    RUNNING: ("running",),
    INACTIVE: ("removed", "hidden", "disabled"),
}
_TONES = {state: tone for tone, states in _STATES_BY_TONE.items() for state in states}


def tone_for(state: str) -> Tone:
    return _TONES.get(state, NEUTRAL)
