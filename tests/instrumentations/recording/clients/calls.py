"""The calls of every client: one works, one fails, and one names no tool. Text with CANARY is private."""

CALLS = [
    ("find_book", {"title": "CANARY_argument", "password": "CANARY_password"}),
    ("borrow_book", {"title": "Emma", "days": 90}),
    ("no_such_tool", {}),
]
