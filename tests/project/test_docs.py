"""The code in the manual and in the docstrings runs, and the manual's links lead somewhere."""

import doctest
import importlib
import inspect
import json
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import gpuloader
from docs import make_api
from tests.helpers import ROOT, write

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
# A block of Python, and what the page says that it prints.
CODE = re.compile(r"```python\n(.*?)```\n(?:\n```output\n(.*?)```)?", re.DOTALL)
DECIMAL = re.compile(r"(\d+\.\d+)")
RELATIVE_LINK = re.compile(r"\]\((?!http)(?P<path>[^)#]*)#?(?P<anchor>[^)]*)\)")
# The names that an example in a docstring may use without importing them.
ASSUMED_NAMES = {"np": np, "pa": pa, "json": json, "Path": Path}
ASSUMED_NAMES |= {name: getattr(gpuloader, name) for name in gpuloader.__all__}


def words_and_numbers(text):
    """Split text into its decimal numbers and what lies between them.

    They are compared apart, since a loss may differ in its last digit between processors.
    """
    parts = DECIMAL.split(text)
    return parts[::2], [float(number) for number in parts[1::2]]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if CODE.search(page.read_text())], ids=lambda page: page.stem
)
def test_the_code_of_a_page_runs_alone_and_prints_what_it_says(page, tmp_path, monkeypatch, capsys):
    if page.stem == "torchrec":
        pytest.importorskip("torchrec")
    if page.stem == "README":
        columns = {"age": [30, None], "items": [[1], [2, 3]], "label": [0, 1]}
        write(tmp_path / "clicks" / "0.parquet", columns)
    monkeypatch.chdir(tmp_path)
    names = {}
    for code, output in CODE.findall(page.read_text()):
        exec(code, names)
        words, numbers = words_and_numbers(capsys.readouterr().out)
        if output:
            expected_words, expected_numbers = words_and_numbers(output)
            assert words == expected_words
            assert numbers == pytest.approx(expected_numbers, abs=0.011)


def run_examples(docstring, names, label):
    """Run a docstring's examples, and return how many failed and how many there were."""
    test = doctest.DocTestParser().get_doctest(docstring, names, label, filename=None, lineno=0)
    return doctest.DocTestRunner().run(test)


def check_docstring(value, label, names, needs_example):
    docstring = inspect.getdoc(value)
    assert docstring, label
    failed, attempted = run_examples(docstring, names, label)
    assert not failed, label
    if needs_example and not isinstance(value, property):
        assert attempted, label


@pytest.mark.parametrize("module_name", make_api.MODULES)
def test_everything_public_has_a_docstring_whose_example_runs(module_name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = importlib.import_module(module_name)
    exports = {name: getattr(module, name) for name in module.__all__}
    module_names = ASSUMED_NAMES | exports
    is_merlins = module_name.startswith("gpuloader.merlin")
    for name, value in exports.items():
        check_docstring(value, name, module_names, needs_example=True)
        is_for_subclasses = name in ("Source", "CacheStore")
        members_need_examples = not (is_for_subclasses or is_merlins)
        for member_name in make_api.members_of(value):
            # Inherited examples are written for the plain loader.
            is_inherited = name == "Loader" and hasattr(gpuloader.Loader, member_name)
            names = ASSUMED_NAMES if is_inherited else module_names
            member = getattr(value, member_name)
            check_docstring(member, f"{name}.{member_name}", names, members_need_examples)


def test_the_example_of_indexing_runs():
    """The test above passes over names that begin with an underscore."""
    docstring = gpuloader.Dataset.__getitem__.__doc__
    failed, attempted = run_examples(docstring, ASSUMED_NAMES, "indexing")
    assert attempted > 0
    assert failed == 0


def test_the_api_page_is_current():
    assert make_api.PAGE.read_text() == make_api.page(), "run python -m docs.make_api"


def anchors_of(page):
    """Return the anchors that a page's headings get."""
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def is_in_the_checkout(path):
    """Return whether a path exists, from the root or from the package."""
    return (ROOT / path).exists() or (ROOT / "gpuloader" / path).exists()


def test_links_and_paths_in_the_manual_lead_somewhere():
    for page in PAGES:
        text = page.read_text()
        for path, anchor in RELATIVE_LINK.findall(text):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            if anchor:
                assert anchor in anchors_of(target), (page, path)
        for python_file in re.findall(r"`([\w/]+/\w+\.py)`", text):
            assert is_in_the_checkout(python_file), (page, python_file)
    architecture = (ROOT / "docs/concepts/architecture.md").read_text()
    for folder in re.findall(r"`([\w/]+/)`", architecture):
        assert is_in_the_checkout(folder), folder
