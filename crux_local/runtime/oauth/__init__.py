"""Signing in to servers with OAuth, and sending the token, on the `mcp` SDK's OAuth client."""
