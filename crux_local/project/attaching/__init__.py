"""Puts taps into the configs of other clients, and takes them out, for `crux attach` and `crux detach`.

`plans` decides what becomes of each server, and saves the file. `obstacles` says which servers to leave alone.
`edits` changes one entry's text, at the positions that `layout` finds.
"""
