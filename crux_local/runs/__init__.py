"""Spans, steps, run status and diagnoses. No I/O."""
