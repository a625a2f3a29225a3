"""The MCP client: a `session` speaks the protocol over a `channel`, of which each transport has its own.

Importing the `mcp` package takes most of a second. Only `http` and `sdk_channels` do, so stdio never waits for it.
"""
