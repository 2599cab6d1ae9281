"""Every app as an MCP server. The stdio bridge shares `messages` and `catalogue`."""
