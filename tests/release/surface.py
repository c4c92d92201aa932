"""Lists what the installed ep_comm offers, as facts about each public name, command, report and variable."""

import ast
import dataclasses
import importlib
import inspect
import json
import re
import tempfile
import textwrap
from pathlib import Path
from unittest import mock

import typer
from typer.testing import CliRunner

import ep_comm
from ep_comm.cli import app

MODULES = ("ep_comm", "ep_comm.testing")
MODULES += tuple(f"ep_comm.integrations.{name}" for name in ("transformers", "deep_ep", "vllm"))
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
    if inspect.isfunction(value.__init__):
        facts[f"{name}()"] = _parameters(value)
    for member in _members(value):
        if inspect.isroutine(method := getattr(value, member, None)) and callable(method):
            facts[f"{name}.{member}"] = [] if member == "__exit__" else _parameters(method)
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


def of_variables():
    source = "".join(path.read_text() for path in Path(ep_comm.__file__).parent.rglob("*.py"))
    of_record = [f"EP_COMM_RECORD_{name.upper()}" for name in inspect.signature(ep_comm.record).parameters]
    return {name: [] for name in sorted({*re.findall(r"EP_COMM_[A-Z_]*[A-Z]\b", source), *of_record})}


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
    with tempfile.TemporaryDirectory() as folder:
        facts["balance"] = _report("balance --ranks 2 --slots 3", recording, "--out", Path(folder, "placement.json"))
    return facts
