import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = {
    page.name: blocks
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
}


@pytest.mark.parametrize("blocks", PAGES.values(), ids=PAGES)
def test_examples_run_without_errors_or_warnings(blocks):
    exec("\n".join(blocks), {"__name__": "__main__"})
