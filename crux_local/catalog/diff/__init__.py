"""What changed between two definitions or two listings, and whether it breaks callers.

`tools` is the way in, and `results` has what it returns.
"""
