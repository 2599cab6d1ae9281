"""The ways to run an app."""
