"""Prints the table in docs/performance.md. Run: python -m benchmarks [NAME...]"""

import sys
from importlib import import_module

NAMES = (
    "ingest",
    "peer",
    "release",
    "pages",
    "catalog",
    "serving",
    "kills",
    "memory",
    "discovery",
    "drift",
    "project_index",
    "runtime",
    "gateway",
    "tap",
)

if unknown := set(sys.argv[1:]) - set(NAMES):
    sys.exit(f"There is no benchmark named {min(unknown)}. Choose from {', '.join(NAMES)}.")
print("| Measure | Measured | Target |\n|---|---|---|")
for name in sys.argv[1:] or NAMES:
    for row in import_module(f"benchmarks.{name}").measure():
        print("|", " | ".join(row), "|", flush=True)
