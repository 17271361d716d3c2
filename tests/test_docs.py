"""The examples in docstrings, the README and the docs run, and print what they show."""

import doctest
import importlib
import re
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parent.parent
PYTHON_BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
PAGES = [
    page
    for page in [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/**/*.md"))]
    if "```python" in page.read_text(encoding="utf-8")
]
SOURCES_WITH_EXAMPLES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted(ROOT.glob("embmods/**/*.py"))
    if ">>>" in path.read_text(encoding="utf-8")
]


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", SOURCES_WITH_EXAMPLES)
def test_docstrings(name):
    if "torchrec" in name:
        pytest.importorskip("torchrec")
    module = importlib.import_module(name)
    result = doctest.testmod(module, extraglobs={"torch": torch}, verbose=False)
    assert result.attempted > 0
    assert result.failed == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_page(page, tmp_path, monkeypatch):
    text = page.read_text(encoding="utf-8")
    # The blocks keep their line numbers, so that a traceback points into the page.
    source = ""
    blocks = list(PYTHON_BLOCK.finditer(text))
    assert len(blocks) == text.count("```python"), "start each block's fence in the first column"
    for block in blocks:
        line = text.count("\n", 0, block.start(1))
        source += "\n" * (line - source.count("\n")) + block[1]
    for package in ("torchrec", "fbgemm_gpu"):
        if re.search(rf"^(from|import) (embmods\.)?{package}", source, re.MULTILINE):
            pytest.importorskip(package)
    # TorchScript reads a class's source from the file of its module.
    name = "page_" + re.sub(r"\W", "_", page.stem)
    (tmp_path / f"{name}.py").write_text(source, encoding="utf-8")
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module(name)
