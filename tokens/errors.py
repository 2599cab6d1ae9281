"""What can be wrong with a token, or with its issuer."""


class BadToken(Exception):
    """The message says why, to whoever sent the token. It never quotes the token."""


class Unusable(Exception):
    """The issuer sent something that cannot be used."""
