"""Sealed sessions: the channel, the signed session key and vouchers."""
