"""Pins a release: its recording, and the part of its surface that its docs show.

Run `python -m tests.release.pin tests/release/VERSION` on the release's own code and docs. Then delete the
surface.jsonl of the release before, and empty `WITHDRAWN` in test_promises.py.
"""

import json
import re
import sys
from pathlib import Path

import ep_comm
from tests.release import program, surface

ROOT = Path(ep_comm.__file__).parents[1]
_FOR_DEVELOPERS = ("architecture.md", "protocols.md")
# Their methods are those of vLLM's interface, and follow it.
_ONLY_CONSTRUCTED = ("EpCommPrepareAndFinalize",)


def code_in(pages):
    """What is in backticks, blocks included."""
    return " ".join(match[2] for page in pages for match in re.finditer(r"(```|`)(.+?)\1", page, re.DOTALL))


def shows(code, word):
    return bool(re.search(rf"(?<![\w-]){re.escape(word)}(?![\w-])", code))


def _is_shown(member, code):
    return member.startswith("__") or member == "forward" or shows(code, member)


def _of_a_name(name, facts, code):
    """Every exported name stays, since users get most classes from a function. Members and parameters must be shown."""
    *owners, last = name.split(".")
    if "deep_ep" in owners:  # the docs promise DeepEP's API as a whole
        return facts
    if last.endswith("()") and last[:-1] not in code:
        return None
    if owners and owners[-1][0].isupper() and (owners[-1] in _ONLY_CONSTRUCTED or not _is_shown(last, code)):
        return None

    def is_shown(fact):
        kind, _, rest = fact.partition(" ")
        if kind == "has":
            return last not in _ONLY_CONSTRUCTED and _is_shown(rest, code)
        if kind in ("position", "keyword"):
            return shows(code, word := rest.split()[-1]) or (kind == "position" and f"needs {word}" in facts)
        return kind in ("is", "item", "needs", "takes") or shows(code, fact.partition("=")[0])

    return list(filter(is_shown, facts))


def _of_a_command(facts, code):
    return [fact for fact in facts if not fact.startswith("--") or shows(code, re.split("[ =]", fact)[0])]


def _of_a_report(name, facts, pages):
    command = name.partition(",")[0]
    code = code_in(page for page in pages if f"ep-comm {command}" in page and "`--json`" in page)
    return [fact for fact in facts if fact[0] != "." or shows(code, fact.rpartition(".")[2])]


def documented(recording):
    """(part, name, facts) for all that the docs show."""
    paths = [ROOT / "README.md", *(path for path in ROOT.glob("docs/**/*.md") if path.name not in _FOR_DEVELOPERS)]
    pages = [path.read_text() for path in paths]
    code = code_in(pages)
    for module in surface.MODULES:
        for name, facts in surface.of_module(module).items():
            if (shown := _of_a_name(name, facts, code)) is not None:
                yield module, name, shown
    yield from (("commands", name, _of_a_command(facts, code)) for name, facts in surface.of_commands().items())
    yield from (("variables", name, []) for name in surface.of_variables() if shows(code, name))
    for name, facts in surface.of_reports(recording).items():
        yield "reports", name, _of_a_report(name, facts, pages)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    program.record(folder / "recording")
    (folder / "surface.jsonl").write_text("".join(json.dumps(line) + "\n" for line in documented(folder / "recording")))
