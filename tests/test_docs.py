"""The code in the docs runs as it is printed, and their links, lists and quoted messages are true."""

import ast
import contextlib
import importlib
import inspect
import io
import re
from pathlib import Path

import pytest

import ep_comm
from ep_comm.testing import run_ranks

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = sorted([*ROOT.glob("*.md"), *DOCS.glob("*.md")])
SOURCES = sorted([*(ROOT / "ep_comm").rglob("*.py"), *(ROOT / "kernels" / "ep_kernels").rglob("*.py")])


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", (DOCS / page).read_text(), re.DOTALL | re.MULTILINE)


def printed_by(code):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        exec(code, {"__name__": "__main__"})
    return output.getvalue()


def test_the_readme(device):
    (code,) = python_blocks("../README.md")
    printed = run_ranks(printed_by, 2, f"{code}\nassert 0.02 < y.float().std() < 1", device=device)
    assert printed[1] == "rank 1 serves experts [4, 5, 6, 7], and got [5, 256]\n"


def test_the_page_on_your_own_experts(device):
    code = python_blocks("own-experts.md")[0]
    assert run_ranks(printed_by, 2, code, device=device) == ["rank 0: 3 tokens match\n", "rank 1: 4 tokens match\n"]


def test_the_balancing_page():
    printed = run_ranks(printed_by, 2, python_blocks("balancing.md")[0], device="cpu")
    assert sorted(re.findall(r"(\d+) picks", text) for text in printed) == [["0", "128"], ["256", "128"]]


@pytest.mark.slow
def test_getting_started(device):
    (code,) = python_blocks("getting-started.md")
    printed = run_ranks(printed_by, 2, f"{code}\nassert y.isfinite().all() and y.any()", device=device)
    assert all(printed) and "".join(printed) in (DOCS / "getting-started.md").read_text()


@pytest.mark.slow
def test_the_tensor_parallel_layer():
    code = f"{python_blocks('moe.md')[1]}\nprint(y.float().square().sum().item())"
    sums = [float(text) for text in run_ranks(printed_by, 4, code, device="cpu")]
    assert sums[0] == sums[1] != sums[2] == sums[3]


@pytest.mark.slow
def test_the_transformers_page():
    first, second = run_ranks(printed_by, 2, python_blocks("transformers.md")[0])
    assert "Paris" in first and "four" in second, (first, second)


def prose(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """The file and the anchor of each relative link."""
    for target in re.findall(r"\]\(([^)\s]+)\)", prose(page)):
        if "://" not in target:
            path, _, anchor = target.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


def test_every_link_resolves():
    broken = [
        f"{page.name}: {path.name}#{anchor}"
        for page in PAGES
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert not broken


def test_the_readme_links_every_page():
    assert not {page.resolve() for page in DOCS.glob("*.md")} - {path for path, _ in links(ROOT / "README.md")}


def test_every_environment_variable_is_listed():
    source = "".join(path.read_text() for path in SOURCES)
    # The recorder makes its variables' names from the arguments of `record`.
    options = inspect.signature(ep_comm.record).parameters.keys() - {"folder"}
    used = {*re.findall(r"EP_COMM_[A-Z_]*[A-Z]", source), *(f"EP_COMM_RECORD_{name.upper()}" for name in options)}
    assert set(re.findall(r"^\| `(EP_COMM_\w+)`", (DOCS / "environment.md").read_text(), re.MULTILINE)) == used


@pytest.mark.parametrize("module", ["", ".testing", ".integrations.deep_ep", ".integrations.vllm"])
def test_every_public_name_is_documented(module):
    code = " ".join(span for page in DOCS.glob("*.md") for span in re.findall(r"`([^`\n]+)`", prose(page)))
    assert not set(importlib.import_module(f"ep_comm{module}").__all__) - set(re.findall(r"\w+", code))


def test_troubleshooting_quotes_real_messages():
    nodes = (node for path in SOURCES for node in ast.walk(ast.parse(path.read_text())))
    strings = "\n".join(node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))
    # A message has several words, and starts its row. "…" stands for what varies.
    messages = re.findall(r"^\| `([^`]* [^`]*)`", (DOCS / "troubleshooting.md").read_text(), re.MULTILINE)
    assert len(messages) > 20
    assert not [part for message in messages for part in message.split("…") if part.strip() not in strings]
