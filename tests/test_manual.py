"""Every Python example in the README, the docs and the notebooks runs."""

import doctest
import inspect
import re

import nbclient
import nbformat
import pymc as pm
import pytest
from checks import ROOT

import pymc_exact as pe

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


@pytest.mark.parametrize(
    "item",
    [pe, *(getattr(pe, name) for name in pe.__all__ if name != "__version__")],
    ids=lambda item: item.__name__,
)
def test_docstrings(item, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pm.Model() as model:
        mean = pm.Normal("slope", 0, 2) * pm.Data("x", [1.0, 2, 3])
        pm.Normal("y", mean, 1, observed=pm.Data("response", [2.0, 4, 6]))
    names = {"pm": pm, "pe": pe, "model": model, "posterior": pe.solve(model)}
    runner = doctest.DocTestRunner()
    for test in doctest.DocTestFinder().find(item, globs=names):
        assert not runner.run(test).failed
    assert runner.tries or not inspect.isfunction(item)
