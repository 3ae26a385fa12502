import re
import subprocess
import sys

import pytest

from docs import build_api
from tests.helpers import ROOT
from tests.suites import as_program

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def code_of(page):
    return "\n".join(blocks_of(page))


def anchors_of(page):
    """Those that GitHub gives its headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [as_program(p, code_of(p)) for p in PAGES if code_of(p)])
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    (tmp_path / "page.py").write_text(code_of(page), "utf-8")
    done = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@each_page
def test_the_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors_of(target), f"{name}#{anchor}"


@pytest.mark.slow
def test_every_public_name_has_a_docstring():
    pytest.importorskip("torch"), pytest.importorskip("ray")
    lacking = []
    for module in build_api.MODULES:
        for name, value in build_api.exports(module).items():
            members = build_api.members(value) if isinstance(value, type) else {}
            named = {name: value} | {f"{name}.{each}": member for each, member in members.items()}
            # A dataclass without one gets its signature.
            lacking += [
                n for n, v in named.items() if not v.__doc__ or v.__doc__.startswith(f"{n}(")
            ]
    assert lacking == []


@pytest.mark.slow
def test_the_api_reference_is_up_to_date():
    pytest.importorskip("torch"), pytest.importorskip("ray")
    assert build_api.PAGE.read_text("utf-8") == build_api.page(), "run python -m docs.build_api"
