"""One module for each wire format. Each turns a request body into reports, not yet interpreted or redacted."""
