"""The one way in: decode, interpret, redact, write."""
