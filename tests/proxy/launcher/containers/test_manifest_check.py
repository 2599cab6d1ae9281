"""`tollhouse manifest check` against a real engine and registry."""

import json

from click.testing import CliRunner

from tests.support.engine import BROWSE, Engine
from tests.support.manifests import tool
from tollhouse.commands.manifest import command


def test_check_pulls_the_image_and_compares_its_label(tmp_path):
    engine, file = Engine(), tmp_path / "manifest.json"
    file.write_text(json.dumps({"tools": [tool(BROWSE, 5000, name="browse")]}))

    def check(image):
        return CliRunner().invoke(command, ["check", str(file), image], catch_exceptions=False)

    same = engine.publish(5000)
    pulled, present = check(same), check(same)
    assert (pulled.exit_code, pulled.stderr) == (0, f"Pulling {same}\n")
    assert (present.exit_code, present.stderr) == (0, "")
    for image, cause in [
        (engine.publish(50), "5000 in the file, 50 in the image"),
        (engine.publish(labels={}), "has no label"),
        (f"{engine.registry}/absent:latest", "cannot get"),
    ]:
        result = check(image)
        assert (result.exit_code, cause in result.output) == (1, True), result.output
