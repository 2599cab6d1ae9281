"""What the manager and its clients both speak: TLS, header rules, a price's text and MCP."""
