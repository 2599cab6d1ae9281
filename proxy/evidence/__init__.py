"""The manager's identity: its CA, its leaves and its quotes."""
