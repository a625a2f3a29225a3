"""Crux Local: see what MCP servers do to an AI application."""

__version__ = "0.1.0"
