"""What the ledger raises."""


class LedgerError(Exception):
    """The ledger refused an operation and changed nothing, or could not carry it out."""


class StorageError(LedgerError):
    """The database failed or is out of reach. Trying again with the same key is safe."""


class FeedError(LedgerError):
    """A manager is out of reach, failed attestation, or gave an answer that cannot be used."""


class NotFound(LedgerError):
    """There is no such account, API key, fee or transaction."""


class KeyReused(LedgerError):
    """An idempotency key was used before, for something else."""


class LimitReached(LedgerError):
    """The account has, or has lately made, as many API keys as it may."""
