"""Decides whether one schema accepts a value that another rejects.

Both schemas compile to formulas, and the solver looks for a value that satisfies `old and not new`. It says
"there is none" only by exact reasoning, and a value that it finds counts only once `jsonschema` agrees.
"""
