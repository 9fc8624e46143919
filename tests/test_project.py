"""The manual's code runs, and the layers import one way."""

import ast
import re

import pytest

import adamw_jax as aj
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
LAYERS = ["_dtypes", "_checks", "_backends", "_storage", "_leaves", "_engine", "_transforms"]
LAYERS += ["_schedules", "_optimizers", "_training", "_tools"]


@pytest.mark.parametrize(
    "page", [p for p in PAGES if "```python" in p.read_text("utf-8")], ids=lambda p: p.name
)
def test_every_code_block_runs(page, tmp_path, monkeypatch):
    """A page's blocks run in order, in one namespace."""
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for block in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        if "import torch" in block:
            pytest.importorskip("torch")
        exec(compile(block, page.name, "exec"), namespace)
    assert "aj" in namespace


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8"))
    assert [t for t in targets if not (page.parent / t).exists()] == []


def test_the_reference_covers_every_public_name():
    text = (ROOT / "docs/api.md").read_text("utf-8")
    assert [name for name in aj.__all__ if not re.search(rf"`{name}\b", text)] == []


def test_every_private_module_is_in_a_layer():
    found = {path.stem for path in (ROOT / "adamw_jax").glob("_[a-z]*")}
    assert found == set(LAYERS)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_nothing_above_it_and_nothing_private_of_jax(layer):
    """So the engine imports no transform."""
    allowed = tuple(f"adamw_jax.{name}" for name in LAYERS[: LAYERS.index(layer) + 1])
    package = ROOT / "adamw_jax"
    for file in [*(package / layer).rglob("*.py"), *package.glob(f"{layer}.py")]:
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
                name = ".".join(filter(None, [getattr(node, "module", None), alias.name]))
                assert "._src" not in name, file
                assert name.startswith(allowed) or not name.startswith("adamw_jax"), file
