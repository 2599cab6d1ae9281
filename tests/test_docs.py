"""The manual's links lead somewhere, and its guides do what they show."""

import re

from click.testing import CliRunner

from tests.support.guide import ROOT, follow_page, free_ports, replaced
from tollhouse.commands import demo

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("deploy/examples/*/*.md")]


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def links(page):
    """Each as a path and an anchor."""
    for target in re.findall(r"\]\((?!https?://)([^)]*)\)", prose(page)):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_link_and_anchor_resolves():
    broken = [
        f"{page.name} -> {path.name}#{anchor}"
        for page in PAGES
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert not broken


def test_the_readme_lists_every_page():
    assert set(ROOT.glob("docs/*.md")) <= {path for path, _ in links(ROOT / "README.md")}


def test_the_callers_guide(tmp_path):
    # The reader's second terminal.
    in_background = (
        "--folder demo > tour &\nuntil grep -q ^Serving tour; do kill -0 $!; sleep .1; done"
    )
    with free_ports("8443") as ports:
        ours = ports | {"--folder demo": in_background}
        follow_page(replaced((ROOT / "docs/calling.md").read_text(), ours), tmp_path)


def test_the_demo_leaves_an_existing_folder_alone(tmp_path):
    result = CliRunner().invoke(demo.command, ["--folder", str(tmp_path)])
    assert result.exit_code == 1 and "File exists" in result.stderr
    assert not list(tmp_path.iterdir())


def test_the_operators_guide(tmp_path):
    with free_ports("8443", "9000", "8000") as ports:
        follow_page(replaced((ROOT / "docs/hosting.md").read_text(), ports), tmp_path)
