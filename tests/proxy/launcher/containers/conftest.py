import contextlib

import pytest

from tests.support.apps import LoadedApp
from tests.support.engine import Engine
from tests.support.networks import Outside


@pytest.fixture(scope="session")
def engine():
    engine = Engine()
    yield engine
    engine.docker.close()


@pytest.fixture(scope="session")
def image(engine):
    """An app whose tool costs 5000. We pull it, so that no manager removes it between tests."""
    image = engine.publish(5000)
    engine.docker.images.pull(image)
    return image


@pytest.fixture(scope="module")
def manager_options():
    return {"apps": []}


@pytest.fixture
def new_app(engine, module_manager):
    """Names apps on the module's manager, and unloads them afterwards."""
    with contextlib.ExitStack() as stack:

        def new_app():
            app = LoadedApp(module_manager, engine)
            stack.callback(app.unload)
            return app

        yield new_app


@pytest.fixture
def app(new_app):
    return new_app()


@pytest.fixture
def lone_app(engine, deploy):
    """Names an app on a manager of its own, which has yet to be started."""
    return lambda **options: LoadedApp(deploy(start=False, apps=[], **options), engine)


@pytest.fixture
def outside(engine):
    with contextlib.closing(Outside()) as outside:
        yield outside
