"""A whole deployment on loopback, with no Docker and no TEE."""
