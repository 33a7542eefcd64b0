"""The examples in the manual's pages run as written."""

import re
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    "page", ["api.md", "cpu.md", "models.md", "sparsity.md", "transformations.md"]
)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = (Path(__file__).parents[1] / "docs" / page).read_text()
    blocks = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {})
