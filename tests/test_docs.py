import dataclasses
import re

import czsl
from czsl_cli.main import app
from tests.support.files import ROOT

PAGES = [*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")]


def test_every_setting_is_documented_with_its_default():
    rows = [line.split("|") for line in (ROOT / "docs" / "settings.md").read_text().splitlines() if line[:3] == "| `"]
    documented = {name: row[2] for row in rows for name in re.findall(r"`(\w+)`", row[1])}
    defaults = dataclasses.asdict(czsl.TrainConfig())
    assert documented.keys() == defaults.keys()
    for name, value in defaults.items():
        if isinstance(value, (str, int, float)):
            assert str(value).lower() in re.split(r"[`,\s]+", documented[name].lower()), name


def test_every_command_is_documented():
    manual = "".join(page.read_text() for page in PAGES if page.name != "CHANGELOG.md")
    documented = re.findall(r"(?:`|^czsl-export )([a-z-]+)[ `]", manual, re.MULTILINE)
    assert {command.callback.__name__.replace("_", "-") for command in app.registered_commands} <= set(documented)


def test_every_public_name_is_documented():
    library = (ROOT / "docs" / "reference.md").read_text().partition("## Library")[2]
    rows = [line for line in library.splitlines() if line.startswith("|")]
    assert sorted(re.findall(r"`(\w+)`", "".join(rows))) == sorted(czsl.__all__)


def test_links_lead_somewhere():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name}: {file}"
            headings = re.findall(r"^#+ (.+)", target.read_text(), re.MULTILINE) if anchor else []
            anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            assert not anchor or anchor in anchors, f"{page.name}: {file}#{anchor}"
