"""Every app as an MCP server."""
