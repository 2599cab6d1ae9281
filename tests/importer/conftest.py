import json

import pytest
from click.testing import CliRunner

from tollhouse.commands.manifest import command


@pytest.fixture(scope="session")
def run():
    def run(*arguments):
        return CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False)

    return run


@pytest.fixture
def describe(tmp_path):
    """Saves a description with these paths, and returns the options that import it."""

    def describe(paths, **top):
        path = tmp_path / "openapi.json"
        path.write_text(json.dumps({"openapi": "3.0.3", "paths": paths, **top}))
        return "import", "--openapi", path

    return describe
