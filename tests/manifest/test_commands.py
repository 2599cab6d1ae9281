import json

import pytest
from click.testing import CliRunner

from tests.support.manifests import tool
from tollhouse.commands.manifest import command
from tollhouse.manifest.label import LABEL, encode_label, read_labels
from tollhouse.manifest.oci import layout_digests, write_layout

DOCUMENT = {"tools": [tool("/browse", 5000, name="browse"), tool("/stats", auth="owner")]}


def run(*arguments):
    return CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "manifest.json"
    path.write_text(json.dumps(DOCUMENT))
    return path


def test_label_prints_what_a_manager_reads(file):
    value = run("label", file).stdout.strip()
    assert read_labels({LABEL: value}).tools[0].price.credits == 5000


def test_the_label_does_not_depend_on_how_the_file_was_saved(file):
    clean = run("label", file).stdout
    file.write_text(json.dumps(DOCUMENT, indent="\t"), encoding="utf-8-sig", newline="\r\n")
    assert run("label", file).stdout == clean


def test_lint_shows_prices_and_recommends_deny(file):
    result = run("lint", file)
    assert result.exit_code == 0
    assert result.stdout.splitlines()[1:] == [
        "browse  /browse   5000 credits (£0.005)  public",
        "/stats  /stats    free                   owner",
    ]
    assert '"undeclared": "deny"' in result.stderr
    file.write_text(json.dumps({**DOCUMENT, "x-privasys": {"undeclared": "deny"}}))
    assert run("lint", file).stderr == ""


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (json.dumps(DOCUMENT).replace("x-privasys", "x-privasis"), "did you mean `x-privasys`"),
        (json.dumps(DOCUMENT).replace("5000", '"5000"'), 'tool "browse": `x-privasys.price.cr'),
        (json.dumps({"tools": [tool("/a", name="t"), tool("/b", name="t")]}), "2 tools are named"),
        ('{\n"tools": [],\n}', "not JSON"),
        (json.dumps({"notes": "x" * 800_000}), "its label would be"),
    ],
    ids=["misspelt", "ill-typed", "same name", "syntax", "too long"],
)
def test_lint_fails_and_says_why(file, content, cause):
    file.write_text(content)
    result = run("lint", file)
    assert result.exit_code == 1
    assert cause in result.stderr
    assert str(file) in result.stderr


def test_lint_for_scripts(file):
    report = json.loads(run("lint", "--json", file).stdout)
    assert report["tools"][0]["x-privasys"]["price"]["credits"] == 5000
    assert (report["problems"], len(report["advice"])) == ([], 1)


def test_files_that_cannot_be_read(file):
    file.write_text("{}", encoding="utf-16")
    assert "save it as UTF-8" in run("label", file).stderr
    assert "No such file" in run("label", file.with_name("absent")).stderr


def test_check_accepts_the_same_manifest_in_any_form(file, tmp_path):
    digest = write_layout(tmp_path / "image", {LABEL: json.dumps(DOCUMENT, sort_keys=True)})
    assert run("check", file, tmp_path / "image").exit_code == 0
    assert run("check", file, f"{tmp_path}/image@{digest}").exit_code == 0


def test_layout_writes_an_image_that_carries_the_file(file, tmp_path):
    digest = run("layout", file, tmp_path / "image").stdout.strip()
    assert run("check", file, f"{tmp_path}/image@{digest}").exit_code == 0


def test_layout_leaves_an_existing_image_alone(file, tmp_path):
    digest = write_layout(tmp_path / "image", None)
    result = run("layout", file, tmp_path / "image")
    assert result.exit_code == 1 and "exists" in result.stderr
    assert layout_digests(tmp_path / "image") == [digest]


def test_check_shows_each_difference(file, tmp_path):
    built = {"tools": [tool("/new"), tool("/browse", 50, name="browse"), DOCUMENT["tools"][1]]}
    write_layout(tmp_path / "image", {LABEL: encode_label(built)})
    result = run("check", file, tmp_path / "image")
    assert result.exit_code == 1
    price, added = result.stdout.splitlines()
    assert price == 'tools["browse"].x-privasys.price.credits: 5000 in the file, 50 in the image'
    assert added.startswith('tools["/new"]: absent in the file')


@pytest.mark.parametrize(
    ("labels", "cause"), [(None, "would be free"), ({LABEL: "{tools:[]}"}, "quotes stripped")]
)
def test_check_fails_without_a_usable_label(file, tmp_path, labels, cause):
    write_layout(tmp_path / "image", labels)
    result = run("check", file, tmp_path / "image")
    assert result.exit_code == 1
    assert cause in result.stderr


def test_check_with_no_engine(file, tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/absent.sock")
    result = run("check", file, "browser:latest")
    assert result.exit_code == 1
    assert "cannot ask Docker" in result.stderr
