"""Gets tokens from an OIDC issuer, and keeps them fresh."""
