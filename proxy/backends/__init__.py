"""The ways in which a worker reaches an app."""
