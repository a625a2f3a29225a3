"""Puts taps into the configs of other clients, and takes them out."""
