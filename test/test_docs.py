"""The manual is true: its examples run, and it names every op."""

import re

import pytest

import torch_tileops as tileops
from benchmarks import report
from benchmarks.results import Results
from support import ROOT, run_python
from torch_tileops.explaining import NAMES
from torch_tileops.runtime.registry import OPS

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def name_of(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=name_of)
def test_examples_run(page, tmp_path):
    script = tmp_path / "example.py"  # CuTeDSL reads a kernel's source from its file.
    script.write_text("\n".join(examples(page)))
    output = run_python(f"import runpy; runpy.run_path('{script}', run_name='__main__')")
    assert "Warning: tileops" not in output


def test_the_reference_has_every_op_and_its_routes_on_its_familys_page():
    missing = []
    for name in NAMES:
        family = getattr(tileops, name).__module__.split(".")[1]
        text = (ROOT / f"docs/ops/{family}.md").read_text()
        routes = {route for op in OPS.values() if op.name == name for route in op.routes}
        missing += [(family, word) for word in (name, *routes) if f"`{word}`" not in text]
    assert missing == []


def test_every_module_of_primitives_is_called_public_or_internal():
    text = (ROOT / "docs/primitives.md").read_text()
    rows = re.findall(r"^\| (.*) \| (?:public|internal):", text, flags=re.MULTILINE)
    modules = [path.stem for path in ROOT.glob("torch_tileops/primitives/[a-z]*.py")]
    assert sorted(re.findall(r"`(\w+)`", " ".join(rows))) == sorted(modules)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_names_and_links_lead_somewhere(page):
    text = page.read_text()
    for name in re.findall(r"(?<![\w.])tileops\.([a-z_0-9]+)", text):
        assert hasattr(tileops, name)
    for link in re.findall(r"\]\((?!https?:)([^)#]+)", text):
        assert (page.parent / link).exists()


@pytest.mark.parametrize("page", report.PAGES, ids=name_of)
def test_the_tables_are_those_of_the_results_file(page):
    text = page.read_text()
    assert report.BLOCK.search(text) and text == report.filled(text, Results.committed())


def test_every_plot_of_the_docs_is_drawn_from_the_results_file(tmp_path):
    report.plots.draw(Results.committed(), tmp_path)
    drawn = {path.name for path in tmp_path.iterdir()}
    assert drawn == {path.name for path in ROOT.glob("docs/plots/*")}
