"""A module for each format that a request can have. Each turns a body into reports, not yet interpreted or redacted."""
