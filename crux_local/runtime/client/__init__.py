"""Everything that touches the `mcp` package. Imported only when a connection opens."""
