"""The verifying client."""
