"""Finds witnesses: values that one schema accepts and another rejects.

`compiler` turns both schemas into `formulas`, and `search` looks for a value that satisfies `old and not new`, which
`scalars` and `containers` build. The solver says that there is no such value only by exact reasoning. Where it cannot
be exact, it says that it is unsure.
"""
