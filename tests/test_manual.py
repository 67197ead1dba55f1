"""Every Python example in the README, the docs and the notebooks runs."""

import doctest
import re

import nbclient
import nbformat
import pytest
from checks import ROOT

import pymc_exact

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = page.read_text()
    source = "\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL))
    exec(compile(source, str(page), "exec"), {"__name__": "example"})
    for link in re.findall(r"\]\(([^)#]+)[^)]*\)", text):
        assert (page.parent / link).exists()


@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda p: p.stem)
def test_notebook(path, tmp_path):
    notebook = nbformat.read(path, as_version=4)
    nbclient.execute(notebook, cwd=tmp_path, timeout=300)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)


def test_the_package_docstring():
    results = doctest.testmod(pymc_exact)
    assert results.attempted
    assert not results.failed
