"""Manifests that others wrote, and those that are imported from real services."""

import json
import subprocess
import sys

from playwright.sync_api import expect

from tests.explorer.driving import button, call_for_free, choose, field, visit
from tests.importer.workshop import serving
from tests.support.manager import tool
from tests.support.mcp_servers import running
from tests.support.shared import shared_data


def imported(tmp_path, *source):
    file = tmp_path / "manifest.json"
    importing = [sys.executable, "-m", "tollhouse", "manifest", "import"]
    subprocess.run([*importing, *source, "--into", file, "--price", "*=0"], check=True)
    return json.loads(file.read_text())


def test_every_real_tool_has_a_field_for_each_argument(deploy, explore, context):
    files = sorted(shared_data("manifests").glob("*.json"))
    listed = [each for file in files for each in json.loads(file.read_text())["tools"]]
    schemas = [s for each in listed if (s := each.get("inputSchema", {})).get("properties")]
    tools = [tool(f"t{number}") | {"inputSchema": each} for number, each in enumerate(schemas)]
    page = visit(context, explore(deploy(manifest={"tools": tools})))
    forms = page.locator("#tools button").evaluate_all(
        """(buttons) => Array.fromAsync(buttons, (button) => {
          button.click();
          return [...document.querySelectorAll("form > div:first-child > *")].map((field) => [
            field.querySelector("bdi").textContent, Boolean(field.querySelector(".code"))]);
        })"""
    )
    assert len(forms) == len(schemas) > 50
    for form, schema in zip(forms, schemas, strict=True):
        assert [name for name, _ in form] == list(schema["properties"])
        for name, is_json in form:
            described = schema["properties"][name]
            is_open = described.get("type", "object") == "object" and "properties" not in described
            assert is_json == is_open, name


def test_a_fastapi_service_with_its_uploads(deploy, explore, context, tmp_path):
    with serving() as service:
        manifest = imported(tmp_path, "--openapi", f"{service}/openapi.json")
        page = visit(context, explore(deploy(manifest=manifest, load={"upstream": service})))
        choose(page, "create_job_jobs_post")
        field(page, "speed").select_option(label="fast")
        field(page, "dry").select_option("true")
        button(page, "Add an item to steps").click()
        for each in field(page, "text").all():
            each.fill("owls")
        expect(call_for_free(page)).to_contain_text('"steps": 1, "dry": true')

        choose(page, "transcribe_transcripts_post")
        field(page, "language").fill("de")
        button(page, "Add an item to more").click()
        for name, file, content in [("audio", "Köln; 1.wav", b"\0\xff"), ("more 1", "b", b"")]:
            field(page, name).set_input_files({"name": file, "mimeType": "", "buffer": content})
        expect(page.locator("form")).to_contain_text("Köln; 1.wav, 2 bytes")
        expect(page.locator("form")).to_contain_text("b, 0 bytes")
        page.reload()
        answer = call_for_free(page).locator(".answer")
        expect(answer).to_have_text('[ "de", [ "Köln; 1.wav", "00ff" ], [ "b", "" ] ]')


def test_an_mcp_server(deploy, explore, context, tmp_path):
    with running("python-stateless") as urls:
        [url] = urls.values()
        manifest = imported(tmp_path, "--mcp", f"{url}/mcp")
        page = visit(context, explore(deploy(manifest=manifest, load={"upstream": url})))
        choose(page, "search")
        field(page, "query").fill("owls")
        expect(call_for_free(page).locator(".prose")).to_contain_text("all about owls")
        field(page, "query").fill("nothing")
        call = call_for_free(page)
        expect(call.locator(".pill")).to_have_text("422")
        expect(call.locator(".prose")).to_contain_text("nothing was found")
