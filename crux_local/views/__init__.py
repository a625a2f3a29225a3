"""The one set of queries out. Pages, JSON, the terminal and `crux mcp` all show these."""
