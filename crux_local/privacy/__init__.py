"""Decides what may be stored, and makes outside text safe to show. Nothing here reads or writes a file."""
