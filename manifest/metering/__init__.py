"""Finds the counts of a metered price in an answer, for the manager and for a verifier alike."""
