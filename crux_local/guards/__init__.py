"""Host, origin and token checks for everything that listens."""
