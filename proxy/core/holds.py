"""The names under which credit is held: a payer's subject, or that of an API key's cap."""

# Before a key's id. No subject has it, so a cap is counted, lent and held as a payer's credit is.
CAP_MARK = "\n"

Holds = tuple[tuple[str, int], ...]  # what one call holds, under each name
