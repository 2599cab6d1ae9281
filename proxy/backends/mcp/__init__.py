"""The manager as the only client of an app's own MCP server."""
