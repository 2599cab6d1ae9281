"""What every other package shares: the shapes of a call, and what the hub and workers exchange."""
