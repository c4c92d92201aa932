"""Lists what the installed ep_comm promises, as facts about each public name, command and report.

`python -m tests.release.surface FOLDER` pins a release: it writes these facts, and a recording, into FOLDER.
"""

import ast
import dataclasses
import importlib
import inspect
import json
import sys
import textwrap
from pathlib import Path
from unittest import mock

import typer
from typer.testing import CliRunner

import ep_comm
from ep_comm.cli import app
from tests.release import program

MODULES = ("ep_comm", "ep_comm.testing", "ep_comm.integrations.transformers", "ep_comm.integrations.vllm")
# Users get these from a function, and their constructors take private types.
_NOT_CONSTRUCTED = ("Communicator", "ExpertParallel", "ExpertWeights", "Pending", "Memory")
_PROTOCOLS = ("__call__", "__enter__", "__exit__", "__getitem__", "__len__")


def _parameters(function):
    facts = []
    for position, (name, parameter) in enumerate(inspect.signature(function).parameters.items()):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            facts.append(f"takes {parameter.kind.description}")
        elif name != "self":
            facts += [f"position {position}: {name}"] * (parameter.kind != parameter.KEYWORD_ONLY)
            facts += [f"keyword {name}"] * (parameter.kind != parameter.POSITIONAL_ONLY)
            facts.append(f"needs {name}" if parameter.default is parameter.empty else f"{name}={parameter.default!r}")
    return facts


def _members(kind):
    """What `kind` and its bases in ep_comm define, with the attributes that their methods assign."""
    names = {field.name for field in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else set()
    for base in kind.__mro__:
        if base.__module__.startswith("ep_comm"):
            names |= set(vars(base))
            for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(base)))):
                match node:
                    case ast.Attribute(value=ast.Name("self"), ctx=ast.Store()):
                        names.add(node.attr)
    return sorted(name for name in names if not name.startswith("_") or name in _PROTOCOLS)


def _describe(name, value):
    if not callable(value):
        return {name: [f"item {index}: {item}" for index, item in enumerate(value)] if type(value) is tuple else []}
    if not inspect.isclass(value):
        return {name: _parameters(value)}
    bases = [
        base for base in value.__mro__[1:-1] if issubclass(base, Exception) or base.__module__ == "collections.abc"
    ]
    facts = {name: [f"is a {base.__name__}" for base in bases] + [f"has {member}" for member in _members(value)]}
    if value.__name__ not in _NOT_CONSTRUCTED and inspect.isfunction(value.__init__):
        facts[name] += _parameters(value)
    for member in _members(value):
        if inspect.isroutine(method := getattr(value, member, None)):
            facts[f"{name}.{member}"] = _parameters(method)
    return facts


def of_module(name):
    module, facts = importlib.import_module(name), {}
    for public in module.__all__:
        facts |= _describe(f"{name}.{public}", getattr(module, public))
    if name == "ep_comm":
        facts |= _describe("the result of Config.memory", type(ep_comm.Config(128, 4, 2).memory("naive", 2)))
    return facts


def of_commands():
    facts = {}
    for name, command in typer.main.get_command(app).commands.items():
        own = facts[f"ep-comm {name}"] = []
        arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
        for parameter in command.params:
            for flag in [f"argument {arguments.index(parameter)}"] if parameter in arguments else parameter.opts:
                own += [flag, f"needs {flag}" if parameter.required else f"{flag}={parameter.default!r}"]
                own += [f"{flag} may be repeated"] * parameter.multiple
    return facts


def _keys(value, path=""):
    if isinstance(value, list):
        return {key for item in value for key in _keys(item, f"{path}[]")}
    if isinstance(value, dict):
        return {key for name, item in value.items() for key in {f"{path}.{name}"} | _keys(item, f"{path}.{name}")}
    return set()


def _report(words, *paths):
    result = CliRunner().invoke(app, [*words.split(), *map(str, paths), "--json"], catch_exceptions=False)
    return [f"exits with {result.exit_code}", *sorted(_keys(json.loads(result.stdout)))]


def of_reports(recording):
    """The keys of each command's JSON, when all is well, on a fault, and when it can't run."""
    small = "--virtual --device cpu --transport all_to_all --format none --tokens 4 --hidden 32"
    finalize = ep_comm.Communicator.finalize

    def finalize_wrongly(*args, **options):
        return finalize(*args, **options).mul_(2)

    facts = {command: _report(f"{command} {small}") for command in ("verify", "bench")}
    with mock.patch.object(ep_comm.Communicator, "finalize", finalize_wrongly):
        facts["bench, on a fault"] = _report(f"bench {small}")
    run_experts = ep_comm.Experts.__call__
    with mock.patch.object(ep_comm.Experts, "__call__", lambda *args: run_experts(*args).mul_(2)):
        facts["verify, on a fault"] = _report(f"verify {small}")
    facts["verify, on an error"] = _report("verify --format fp7")
    facts["diff"] = _report("diff", recording)
    facts["doctor"] = _report("doctor --virtual --device cpu")
    return facts


def pin(folder):
    program.record(folder / "recording")
    parts = {name: of_module(name) for name in MODULES}
    parts |= {"commands": of_commands(), "reports": of_reports(folder / "recording")}
    lines = [json.dumps([part, name, facts]) for part, named in parts.items() for name, facts in named.items()]
    (folder / "surface.jsonl").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    pin(Path(sys.argv[1]))
