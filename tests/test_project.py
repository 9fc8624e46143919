"""The manual's code runs, and the layers import one way."""

import ast
import re

import pytest

import adamw_jax as aj
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
LAYERS = ["_backends"]


@pytest.mark.parametrize(
    "page", [p for p in PAGES if "```python" in p.read_text("utf-8")], ids=lambda p: p.name
)
def test_every_code_block_runs(page, tmp_path, monkeypatch):
    """A page's blocks run in order, in one namespace."""
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for block in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        for module, needle in (("torch", "import torch"), ("flax.nnx", "import nnx")):
            if needle in block:
                pytest.importorskip(module, exc_type=ImportError)
        exec(compile(block, page.name, "exec"), namespace)
    assert "aj" in namespace


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8"))
    assert [t for t in targets if not (page.parent / t).exists()] == []


def test_the_reference_covers_every_public_name():
    text = (ROOT / "docs/api.md").read_text("utf-8")
    assert [name for name in aj.__all__ if not re.search(rf"`{name}\b", text)] == []


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_nothing_above_it_and_nothing_private_of_jax(layer):
    allowed = tuple(f"adamw_jax.{name}" for name in LAYERS[: LAYERS.index(layer) + 1])
    for file in (ROOT / "adamw_jax" / layer).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                module = getattr(node, "module", None) or node.names[0].name
                assert "._src" not in module, file
                assert module.startswith(allowed) or not module.startswith("adamw_jax"), file
