"""Words for a failure of the network or of TLS."""

import os

from OpenSSL import SSL

CLOSED_EARLY = "the connection was closed early"


def describe(error: BaseException) -> str:
    if isinstance(error, TimeoutError):
        return "timed out"
    if isinstance(error, SSL.SysCallError | SSL.ZeroReturnError):
        return CLOSED_EARLY
    if isinstance(error, SSL.Error) and error.args and error.args[0]:
        return str(error.args[0][0][-1])
    if isinstance(error, OSError) and error.errno and error.errno > 0:
        return os.strerror(error.errno)
    return getattr(error, "strerror", None) or str(error)
