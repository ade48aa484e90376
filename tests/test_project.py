"""The manual's examples run, and the package ships whole."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_and_links_resolve(page, tmp_path, monkeypatch):
    text = page.read_text(encoding="utf-8")
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", text):
        assert (page.parent / target).exists(), target
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "Agg")
    names = {"__name__": "__main__"}
    for block in re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        exec(compile(block, page.name, "exec"), names)  # noqa: S102


def test_every_package_is_listed():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]
    layers = settings["importlinter"]["contracts"][0]["layers"]
    directories = {path.parent for layer in layers for path in (ROOT / layer).rglob("*.py")}
    names = {
        ".".join(["sufficit", *directory.relative_to(ROOT).parts]) for directory in directories
    }
    assert set(settings["setuptools"]["packages"]) == names | {"sufficit"}


def test_importing_loads_no_heavy_library():
    code = "import sys, sufficit as sf; sf.Explainer, sf.MLP; print(*sys.modules)"
    output = subprocess.run(
        [sys.executable, "-c", code], check=True, capture_output=True, text=True
    )
    heavy = {"numba", "pandas", "sklearn", "highspy", "pysat", "pyomo", "onnx", "matplotlib"}
    assert not heavy & set(output.stdout.split())
