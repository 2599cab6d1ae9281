"""Optional dependencies: whether they are installed, and how to get them."""

from importlib.util import find_spec

HAS_LEDGER = all(map(find_spec, ("sqlalchemy", "alembic")))


def how_to_install(extra: str) -> str:
    """Names the checkout: Tollhouse is on no index, where its name could be anyone's."""
    return f"in the Tollhouse checkout, run pip install '.[{extra}]'"
