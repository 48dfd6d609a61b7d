import importlib
import inspect
import pkgutil
import re
import sys
from pathlib import Path

import pytest

import ding_like
from tests.support import ROOT, run

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RUNNER = Path(__file__).with_name("runner.py")


@pytest.mark.timeout(300)
@pytest.mark.parametrize("pages", [PAGES[:1], PAGES[1::2], PAGES[2::2]], ids=["readme", "odd", "even"])
@pytest.mark.slow
def test_the_code_blocks_run(pages, tmp_path):
    run(sys.executable, RUNNER, *pages, env={"TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}, timeout=280)


def test_a_block_that_is_wrong_fails(tmp_path):
    (tmp_path / "page.md").write_text("```sh\nditask --version    # prints 30\n```\n")
    assert "printed ditask" in run(sys.executable, RUNNER, tmp_path / "page.md", code=1).stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", re.sub(r"(?s)```.*?```", "", page.read_text())):
        if file.startswith("https:"):
            continue
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", it).lower().replace(" ", "-") for it in headings], (file, anchor)


def test_the_public_names_are_those_that_the_docs_list():
    listed = {}
    for row in re.findall(r"^\| (`ding_like.*?) \| (.*?) \|", (ROOT / "docs/api.md").read_text(), re.MULTILINE):
        for module in re.findall(r"`(.*?)`", row[0]):
            listed.setdefault(module, set()).update(re.findall(r"`(\w+)`", row[1]))
    porting = (ROOT / "docs/porting.md").read_text().partition("### The names")[2].partition("###")[0]
    listed["ding_like.compat"] = set(re.findall(r"`(\w+)`", porting))

    packages = [it.name for it in pkgutil.walk_packages(ding_like.__path__, "ding_like.") if it.ispkg]
    modules = {name: importlib.import_module(name) for name in ["ding_like", "ding_like.errors", *packages]}
    assert {name: set(module.__all__) for name, module in modules.items() if getattr(module, "__all__", ())} == listed
    public = [getattr(modules[module], name) for module, names in listed.items() for name in names]
    assert [it for it in public if not it.__doc__ and (inspect.isclass(it) or inspect.isfunction(it))] == []
