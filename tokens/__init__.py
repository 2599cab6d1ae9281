"""Checks an OIDC issuer's tokens, for the manager and for the ledger's server."""
