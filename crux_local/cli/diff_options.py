"""The options that `diff` and `check` share."""

from collections.abc import Callable

import click

from crux_local.catalog.diff.results import DEFAULT_THRESHOLD, THRESHOLDS


def _parse_threshold(_context: click.Context, _option: click.Parameter, levels: str) -> str:
    names = [name.strip() for name in levels.split(",")]
    if not set(names) <= set(THRESHOLDS):
        raise click.BadParameter(f"choose from {', '.join(THRESHOLDS)}")
    return max(names, key=THRESHOLDS.index)


def output_options(command: Callable[..., None]) -> Callable[..., None]:
    fail_on = click.option(
        "--fail-on",
        default=DEFAULT_THRESHOLD,
        metavar="LEVEL",
        callback=_parse_threshold,
        help="Exit 1 at this level or worse: breaking, unknown, risky (the default) or compatible. Or never.",
    )
    show_all = click.option(
        "--all", "show_all", is_flag=True, help="Show every change, and not only the most important."
    )
    as_markdown = click.option("--markdown", "as_markdown", is_flag=True, help="Print Markdown.")
    return fail_on(show_all(as_markdown(command)))


def require_one_format(**chosen: bool) -> None:
    """Takes whether each format's option was given, by the option's name."""
    given = [f"--{name}" for name, is_given in chosen.items() if is_given]
    if len(given) > 1:
        raise click.UsageError(f"Choose {given[0]} or {given[1]}, not both.")
