"""Crux Local: see what MCP servers do to an AI application."""
