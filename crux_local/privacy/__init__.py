"""What may be kept. No I/O."""
