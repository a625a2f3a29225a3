"""Tool definitions, fingerprints, availability and schema diffs. No I/O."""
