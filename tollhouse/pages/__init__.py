"""What the Explorer and the ledger's account page share: styles, scripts and their serving."""

from tollhouse.pages.files import PageFiles

__all__ = ["PageFiles"]
