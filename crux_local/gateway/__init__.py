"""One MCP server in front of the configured ones."""
