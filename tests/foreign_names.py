"""Finds the names of other libraries that a source file uses, and looks them up in the installed ones."""

import ast
import contextlib
import functools
import importlib
import inspect
import re

# Each takes an object and the name of an attribute that must be there. The others can do without.
_NEEDING = ("wrap", "set_attr", "getattr")
_ASKING = ("hasattr", "setattr")


def _imports(tree):
    """What each imported name stands for. transformers also comes from a function."""
    imported = {"transformers": "transformers", "import_transformers()": "transformers"}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                imported[alias.asname or alias.name] = ".".join(filter(None, [getattr(node, "module", 0), alias.name]))
    return imported


def _spelled_out(text, meanings):
    parts = text.split(".")
    for count in range(len(parts), 0, -1):
        if meaning := meanings.get(".".join(parts[:count])):
            return ".".join([meaning, *parts[count:]])
    return None


def _accesses(tree):
    """(object, attribute, whether it must be there), also where the attribute is a string."""
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(value=owner, attr=name):
                yield ast.unparse(owner), name, True
            case ast.Call(func=function, args=[owner, ast.Constant(value=str(name)), *rest]):
                if (called := ast.unparse(function).rpartition(".")[2]) in (*_NEEDING, *_ASKING):
                    yield ast.unparse(owner), name, called in _NEEDING and not (called == "getattr" and rest)


def _annotated(declarations, imported):
    """The class of each variable. `Any`, and Triton's types inside a kernel, don't say what attributes a value has."""
    texts = {name: ast.unparse(kind).strip("'").removesuffix(" | None") for name, kind in declarations if kind}
    kinds = {name: _spelled_out(text, imported) for name, text in texts.items() if re.fullmatch(r"[\w.]+", text)}
    return {name: kind for name, kind in kinds.items() if kind and not re.match(r"typing\.|triton\..*language\b", kind)}


@functools.cache
def dotted_names(source):
    """What is imported, and what is reached from there or from a parameter or an attribute with a known class."""
    tree = ast.parse(source)
    imported, nodes = _imports(tree), list(ast.walk(tree))
    fields = [node for node in nodes if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Attribute)]
    scopes = {tree: imported | _annotated([(ast.unparse(one.target), one.annotation) for one in fields], imported)}
    for function in (node for node in nodes if isinstance(node, ast.FunctionDef)):
        parameters = [*function.args.args, *function.args.kwonlyargs]
        scopes[function] = _annotated([(one.arg, one.annotation) for one in parameters], imported)
    names = set(imported.values())
    for scope, meanings in scopes.items():
        for owner, name, is_needed in _accesses(scope):
            whole = _spelled_out(owner, meanings)
            if is_needed and whole and re.fullmatch(r"[\w.]+", whole) and not name.startswith("__"):
                names.add(f"{whole}.{name}")
    return names


def private_attributes(source):
    """Those of any object, whether or not its class is known."""
    return {name for _, name, _ in _accesses(ast.parse(source)) if re.fullmatch(r"_[^_]\w*", name)}


def defined_names(source):
    names = set()
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.Name(id=name, ctx=ast.Store()):
                names.add(name)
            case ast.Attribute(value=ast.Name("self"), attr=name, ctx=ast.Store()):
                names.add(name)
    return names


def _source(kind):
    text = inspect.getsource(kind)
    return f"if True:\n{text}" if text[0].isspace() else text


def _instances_have(kind, name):
    for base in kind.__mro__:
        with contextlib.suppress(OSError, TypeError):  # a class of an extension has no source
            if name in inspect.get_annotations(base) or name in defined_names(_source(base)):
                return True
    return False


def exists(dotted):
    """Follows modules and classes. What lies behind any other object can't be told without running the code."""
    path, *rest = dotted.split(".")
    owner = importlib.import_module(path)
    for name in rest:
        if not inspect.ismodule(owner) and not inspect.isclass(owner):
            return True
        if hasattr(owner, name):
            owner = getattr(owner, name)
        elif inspect.isclass(owner):
            return _instances_have(owner, name)
        else:
            try:
                owner = importlib.import_module(f"{owner.__name__}.{name}")
            except ModuleNotFoundError:
                return False
    return True
