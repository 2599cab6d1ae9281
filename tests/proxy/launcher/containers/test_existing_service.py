"""From an unchanged FastAPI service to a fee: import, label, load with a secret, call."""

import hmac
import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from tests.support.engine import PORT
from tests.support.python_images import PACKAGES, PYTHON, root_file_system
from tollhouse import Client, Consent
from tollhouse.cli import main
from tollhouse.manifest.label import LABEL

SERVICE = Path(__file__).parent / "jobs_service"
SECRET = "open-sesame"
# Imports all that serving will, and saves what the service says at /openapi.json.
WARM_UP = """
import contextlib, json, os, runpy, uvicorn, anyio._backends._asyncio, stringprep, unicodedata
os.environ["SIGNING_KEY"] = ""
with contextlib.redirect_stdout(None):
    from main import app
uvicorn.Config(app).load()
json.dump(app.openapi(), open({description!r}, "w"))
"""


def tollhouse(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout.strip()


@pytest.fixture
def service_image(engine, tmp_path):
    description, manifest = tmp_path / "openapi.json", tmp_path / "manifest.json"
    root = root_file_system(SERVICE, WARM_UP.format(description=str(description)))
    tollhouse("manifest", "import", "--openapi", description, "--into", manifest)

    document = json.loads(manifest.read_text())  # the author's only edits
    document["x-privasys"]["env"] = ["SIGNING_KEY"]
    [create] = [tool for tool in document["tools"] if tool["name"] == "create_job"]
    create["x-privasys"]["price"]["credits"] = 700
    manifest.write_text(json.dumps(document))

    command = [str(PYTHON), "-m", "uvicorn", "main:app", "--host=0.0.0.0", f"--port={PORT}"]
    changes = ["WORKDIR /app", f"ENV PYTHONPATH={PACKAGES}", f"CMD {json.dumps(command)}"]
    return engine.push(
        root, [*changes, f"LABEL {LABEL}={tollhouse('manifest', 'label', manifest)}"]
    )


def test_it_is_sold_by_the_method_with_its_secret(app, service_image):
    manager, app.hostname = app.manager, "localhost"
    outcome = app.try_load(service_image, env={"SIGNING_KEY": SECRET})
    assert outcome["status"] == "running", app.logs().body.decode()
    assert app.logs("stream=stdout").body == b"signing with [hidden]\n"

    trust = {"ca": manager.ca, "allow_simulated": True, "token": manager.token()}
    with Client(manager.url, consent=Consent(max_price=700), **trust) as client:
        made = client.call("create_job", {"text": "owl", "upper": True})
        listed = client.call("list_jobs")
        failed = client.call("create_job", {"text": ""})
    assert (failed.status, failed.charged) == (400, 0)
    signed = {"signature": hmac.new(SECRET.encode(), b"OWL", "sha256").hexdigest()}
    assert (made.json(), made.charged, listed.json(), listed.charged) == (signed, 700, [signed], 0)

    moved = app.request("GET", "/jobs", {"X-Forwarded-Proto": "http"})
    assert (moved.status, moved.headers["Location"]) == (307, "https://localhost/jobs/")
    assert app.request("POST", "/jobs/").status == 402
    assert app.request("GET", "/docs").status == 404
    assert [(fee["function"], fee["credits"]) for fee in app.fees()] == [("create_job", 700)]
