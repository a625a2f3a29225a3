"""What the scripted model asks for. Text that begins with CANARY must never be stored."""

FIND = ("find_book", {"title": "CANARY_argument"})
FORECAST = ("forecast", {"city": "CANARY_argument"})
SEND = ("send_reminder", {"text": "CANARY_argument"})
# The calls that the model asks for, turn by turn. `add_days` and `send_reminder` are local functions.
SCENES = {
    "clean": [[FIND, FORECAST], [("last_incident", {})], [("add_days", {"day": 3, "days": 4})]],
    "tool-error": [
        [("borrow_book", {"title": "Emma", "days": 90}), FORECAST],
        [("borrow_book", {"title": "Emma", "days": 7})],
    ],
    "protocol-error": [[FIND], [("radar", {"city": "Oslo"})]],
    "local-error": [[FIND], [("add_days", {"day": 3, "days": -4})]],
    "server-dies": [[FORECAST], [("rebuild_index", {})]],
    # Nothing listens at the address of `weather`.
    "server-down": [[FIND]],
    # `send_reminder` needs a person's approval, and nobody gives it.
    "pause": [[FIND], [SEND]],
}
