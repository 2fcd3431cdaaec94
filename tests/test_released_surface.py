"""A program written against the first release keeps working. Never regenerate the fixture, which describes it."""

import json

import pytest

from tests.support.files import ROOT
from tests.support.surface import describe_commands, describe_library

RELEASED = json.loads((ROOT / "tests" / "fixtures" / "released-surface.json").read_text())


@pytest.fixture(scope="module")
def library():
    return describe_library()


@pytest.fixture(scope="module")
def commands():
    return describe_commands()


@pytest.mark.parametrize("name", RELEASED["library"])
def test_a_released_name_keeps_its_arguments_and_fields(library, name):
    released = RELEASED["library"][name]
    current = library[name]
    assert current["positional"][: len(released["positional"])] == released["positional"]
    assert set(released["keyword"]) <= {*current["positional"], *current["keyword"]}
    assert set(current["required"]) <= set(released["required"])
    assert set(released["fields"]) <= set(current["fields"])


@pytest.mark.parametrize("name", RELEASED["commands"])
def test_a_released_command_keeps_its_arguments_and_flags(commands, name):
    released = RELEASED["commands"][name]
    current = commands[name]
    assert current["arguments"] == released["arguments"]
    assert released["flags"].items() <= current["flags"].items()
    assert all(flag in released["flags"] for flag, default in current["flags"].items() if default == "required")
