"""The code in the README and the manual runs, each page as one program."""

import re
from pathlib import Path

import jax
import pytest

from tests.helpers import slow

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"```python\n(.*?)```", re.DOTALL)
PAGES = [
    p for p in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if BLOCK.search(p.read_text())
]
LONG = {
    "README",
    "building-blocks",
    "composition",
    "compression",
    "images",
    "model",
    "recognition",
    "restoration",
    "sampling",
    "scale",
    "templates",
    "training",
}


@pytest.mark.parametrize(
    "page",
    [slow(page) if page.stem in LONG else page for page in PAGES],
    ids=lambda page: page.name,
)
def test_page_runs_and_gives_finite_models(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    with jax.numpy_dtype_promotion("standard"):  # optax needs it.
        exec("\n".join(BLOCK.findall(page.read_text())), names)
    assert all(jax.numpy.isfinite(x).all() for x in jax.tree.leaves(names["model"]))
