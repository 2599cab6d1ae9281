import pytest

from tests.ledger.conftest import location, postgres_server  # noqa: F401
from tests.released.release import upgrade


@pytest.fixture(scope="module", params=["first start", "second start"])
def upgraded(request, module_deploy):
    """For tests that change nothing. The first start may migrate; the second reads the result."""
    manager = upgrade(module_deploy)
    if request.param == "second start":
        manager.restart()
    return manager
