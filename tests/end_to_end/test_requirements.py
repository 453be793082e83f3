import tomllib

from packaging.requirements import Requirement

from tests.support.paths import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
REQUIRED = {own.name: own.specifier for own in map(Requirement, PROJECT["dependencies"])}


def test_only_versions_of_antlr_that_the_parser_takes_are_allowed():
    released = ["4.9.2", "4.9.3", "4.10", "4.11.0", "4.11.1", "4.12.0"]
    released += ["4.13.0", "4.13.1", "4.13.2"]
    allowed = REQUIRED["antlr4-python3-runtime"].filter(released)
    assert list(allowed) == ["4.9.3", "4.11.0", "4.11.1", "4.13.2"]


def test_an_extra_repeats_the_versions_of_a_dependency_that_it_extends():
    extras = PROJECT["optional-dependencies"].values()
    again = [own for lines in extras for own in map(Requirement, lines) if own.name in REQUIRED]
    assert again and [own for own in again if own.specifier != REQUIRED[own.name]] == []
