"""Measures Crux Local, and writes the tables of docs/performance.md."""

import argparse
import os
import signal
import sys
import tempfile
import time
import traceback
from importlib import import_module
from pathlib import Path

from benchmarks import PARTS
from benchmarks.bench import Bench
from benchmarks.tables import DOCUMENT, HEADINGS, describe_machine, format_row, replace_section

PART_TIME_LIMIT_SECONDS = 900


def main() -> None:
    options = parse_options()
    # Users have compiled bytecode, so a start that compiles every module would not be theirs.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    signal.signal(signal.SIGALRM, stop_part)

    failed = []
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["CRUX_STATE_DIR"] = str(Path(scratch, "state"))
        bench = Bench(Path(scratch), options.scale)
        if options.output and not options.parts:
            replace_section(options.output, "machine", describe_machine())
        for part in options.parts or PARTS:
            try:
                table = run_part(part, bench)
                if options.output:
                    replace_section(options.output, part, table)
            except Exception:
                traceback.print_exc()
                failed.append(part)
    if failed:
        sys.exit(f'These parts failed, and keep their old tables. Run: make benchmarks PARTS="{" ".join(failed)}"')


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"Any of {', '.join(PARTS)}. Default: all.")
    parser.add_argument("--scale", type=float, default=1, help="Multiplies sizes and repeats, as 0.02 for a trial.")
    parser.add_argument("--output", type=Path, help="The page to rewrite. Default: docs/performance.md, at scale 1.")
    options = parser.parse_args()
    for part in options.parts:
        if part not in PARTS:
            parser.error(f"there is no part named {part}. Choose from {', '.join(PARTS)}")
    if options.output is None and options.scale == 1:
        options.output = DOCUMENT
    return options


def run_part(part: str, bench: Bench) -> str:
    """Prints each row as it is measured, and returns the whole table."""
    print(f"\n{part}", flush=True)
    began = time.monotonic()
    module = import_module(f"benchmarks.{part}")
    headings = getattr(module, "HEADINGS", HEADINGS)
    lines = [format_row(headings), "|---" * len(headings) + "|"]
    signal.alarm(round(PART_TIME_LIMIT_SECONDS * max(bench.scale, 1)))
    try:
        for row in module.measure(bench):
            lines.append(format_row(row))
            print(lines[-1], flush=True)
    finally:
        signal.alarm(0)
    print(f"{part} took {time.monotonic() - began:.0f} s", flush=True)
    return "\n".join(lines)


def stop_part(*_: object) -> None:
    raise RuntimeError("This part is taking too long.")


if __name__ == "__main__":
    main()
