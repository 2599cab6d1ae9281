"""The root of every error that the client library and the verifier raise."""


class TollhouseError(Exception):
    """Its message is fit to show to a user."""


class EvidenceError(TollhouseError):
    """The bytes are not a TDX quote or an SEV-SNP report that we can read."""


class CollateralError(TollhouseError):
    """The vendor's certificates and revocation lists could not be read or fetched."""


class ProviderError(Exception):
    """There is no evidence or collateral to be had. The message says why."""
