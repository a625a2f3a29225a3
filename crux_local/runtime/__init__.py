"""Governed MCP tools for Python applications."""
