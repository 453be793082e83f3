import runpy
import tomllib
from importlib import metadata

from latex2sympy2_extended import antlr_parser
from packaging.requirements import Requirement

from tests.support.paths import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
REQUIRED = {line.name: line.specifier for line in map(Requirement, PROJECT["dependencies"])}


def test_only_versions_of_antlr_that_the_parser_takes_are_allowed(monkeypatch):
    def parser_takes(version):
        """Runs the LaTeX parser's own check, as if this version were installed."""
        with monkeypatch.context() as patch:
            patch.setattr(metadata, "version", lambda _: version)
            try:
                runpy.run_path(antlr_parser.__file__)
            except Exception as error:  # past the check, the installed runtime may not suit
                return "Unsupported ANTLR version" not in str(error)
        return True

    released = ["4.9.2", "4.9.3", "4.10", "4.11.0", "4.11.1", "4.12.0"]
    released += ["4.13.0", "4.13.1", "4.13.2"]
    allowed = REQUIRED["antlr4-python3-runtime"].filter(released)
    assert list(allowed) == list(filter(parser_takes, released))


def test_an_extra_repeats_the_versions_of_a_dependency_that_it_extends():
    extras = PROJECT["optional-dependencies"].values()
    again = [line for lines in extras for line in map(Requirement, lines) if line.name in REQUIRED]
    assert again and [line for line in again if line.specifier != REQUIRED[line.name]] == []
