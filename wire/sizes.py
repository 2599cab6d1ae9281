"""Units for limits."""

KIB = 1024
MIB = 1024 * KIB
