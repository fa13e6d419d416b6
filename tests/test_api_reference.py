"""The docstrings from which the API reference is generated."""

import doctest
import importlib
import inspect
import pkgutil
import re

import pytest
import torch
from torchvision import tv_tensors

import torchaug_ext as T
from apidocs.catalog import list_exports

EXPORTS = {export.name: export.definition for export in list_exports()}
MEMBERS = {
    f"{export.name}.{member}": getattr(export.definition, member)
    for export in list_exports()
    for member in export.list_members()
}
CREATED_BY_PACKAGE = [export.definition for export in list_exports() if not export.is_called_by_users()]
# The native libraries are not Python modules, and `functional` is torchvision's.
MODULE_NAMES = [
    module.name
    for module in pkgutil.walk_packages(T.__path__, "torchaug_ext.")
    if not re.fullmatch(r"torchaug_ext\.(_C\w*|functional)", module.name)
]
DOCTESTS = {
    test.name: test
    for name in MODULE_NAMES
    for test in doctest.DocTestFinder().find(importlib.import_module(name))
    if test.examples
}


def get_declared_docstring(definition):
    """Unlike `inspect.getdoc`, this does not fall back on a base class."""
    return inspect.cleandoc(definition.__doc__ or "")


def list_parameters(definition):
    """Return the parameters that a caller passes, with their asterisks."""
    if definition in CREATED_BY_PACKAGE or isinstance(definition, property):
        return []
    prefixes = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    parameters = inspect.signature(definition).parameters.values()
    return [prefixes.get(each.kind, "") + each.name for each in parameters if each.name != "self"]


def list_documented_parameters(docstring):
    section = re.search(r"^Args:\n((?: {4}.*\n?)+)", docstring, re.MULTILINE)
    return re.findall(r"^ {4}(\*{0,2}\w+): \S", section[1], re.MULTILINE) if section else []


@pytest.mark.parametrize("name", EXPORTS | MEMBERS)
def test_docstring_has_a_summary_and_describes_every_parameter(name):
    definition = (EXPORTS | MEMBERS)[name]
    docstring = get_declared_docstring(definition)
    summary = docstring.partition("\n\n")[0]
    assert summary.endswith(".") and "\n" not in summary, "the first paragraph must be one line"
    assert list_documented_parameters(docstring) == list_parameters(definition)


@pytest.mark.parametrize("name", EXPORTS)
def test_export_has_an_example_that_is_run(name):
    definition = EXPORTS[name]
    assert "\nExample:\n    >>> " in get_declared_docstring(definition)
    assert f"{definition.__module__}.{definition.__qualname__}" in DOCTESTS


@pytest.mark.filterwarnings("ignore:The image decoding and encoding:DeprecationWarning")  # from `JPEG`
@pytest.mark.parametrize("name", DOCTESTS)
def test_docstring_example_gives_its_result(name):
    test, report = DOCTESTS[name], []
    test.globs = {"__name__": __name__, "T": T, "torch": torch, "tv_tensors": tv_tensors}
    results = doctest.DocTestRunner(verbose=False).run(test, out=report.append)
    assert results.attempted and not results.failed, "".join(report)
