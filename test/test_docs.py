"""The manual is true: its examples run, and it names every op."""

import re

import pytest

import torch_tileops as tileops
from support import ROOT, run_python
from torch_tileops.explaining import NAMES

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def name_of(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", filter(examples, PAGES), ids=name_of)
def test_examples_run(page, tmp_path):
    script = tmp_path / "example.py"  # CuTeDSL reads a kernel's source from its file.
    script.write_text("\n".join(examples(page)))
    output = run_python(f"import runpy; runpy.run_path('{script}', run_name='__main__')")
    assert "Warning: tileops" not in output


def test_the_reference_has_every_op():
    reference = "".join(page.read_text() for page in ROOT.glob("docs/ops/*.md"))
    assert [name for name in NAMES if not re.search(rf"`(@tileops\.)?{name}\b", reference)] == []


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_names_and_links_lead_somewhere(page):
    text = page.read_text()
    for name in re.findall(r"(?<![\w.])tileops\.([a-z_0-9]+)", text):
        assert hasattr(tileops, name)
    for link in re.findall(r"\]\((?!https?:)([^)#]+)", text):
        assert (page.parent / link).exists()
