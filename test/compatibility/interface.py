"""Describes the installed Roundel's public Python names and launcher flags.

Run as a program, it prints the record of a release: `python interface.py FLAG... > interface.json`.
"""

import ast
import importlib
import inspect
import json
import subprocess
import sys
from pathlib import Path

PACKAGES = ("roundel", "horovod")


def resolve(path):
    """Takes "module" or "module:attribute.attribute"."""
    module, _, attributes = path.partition(":")
    value = importlib.import_module(module)
    for attribute in filter(None, attributes.split(".")):
        value = getattr(value, attribute)
    return value


def describe(value):
    """A callable's parameters as a signature lists them, or a constant's value. Otherwise None."""
    if isinstance(value, (int, str)):
        return repr(value)
    try:
        parameters = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):
        return None
    if isinstance(value, type) and not _is_ours(value.__init__):
        return None
    parameters = [
        each.replace(annotation=each.empty, default=_default(each)) for each in parameters
    ]
    return [each for each in str(inspect.Signature(parameters))[1:-1].split(", ") if each]


def describe_flag(flag):
    launcher = Path(sys.executable).with_name("roundelrun")
    answer = subprocess.run([launcher, flag], capture_output=True, text=True).stderr
    if "unknown option" in answer:
        return "unknown"
    return "value" if "needs a value" in answer else "switch"


def _default(parameter):
    """Only a plain value has a repr that stays the same from run to run."""
    default = parameter.default
    is_plain = default is parameter.empty or isinstance(default, (int, float, str, type(None)))
    return default if is_plain else ...


def _is_ours(value):
    return (getattr(value, "__module__", None) or "").split(".")[0] in PACKAGES


def _public_modules():
    for package in PACKAGES:
        root = Path(resolve(package).__file__).parent
        for file in sorted(root.rglob("*.py")):
            parts = [package, *file.relative_to(root).with_suffix("").parts]
            parts = [part for part in parts if part != "__init__"]
            if not any(part.startswith("_") for part in parts):
                yield ".".join(parts)
    yield from sorted(name for name in sys.modules if name.startswith("horovod."))


def _public_names(module):
    """As type checkers see it: an import only exports a name by `as`, `*` or `__all__`."""
    nodes = ast.walk(ast.parse(Path(module.__file__).read_text()))
    imports = [node for node in nodes if isinstance(node, (ast.Import, ast.ImportFrom))]
    aliases = [alias for node in imports for alias in node.names if alias.asname != alias.name]
    hidden = {(alias.asname or alias.name).split(".")[0] for alias in aliases}
    hidden -= set(getattr(module, "__all__", ()))
    return sorted(name for name in vars(module) if name[0] != "_" and name not in hidden)


def _members(value):
    owners = value.__mro__ if isinstance(value, type) else type(value).__mro__
    names = {name for owner in owners if _is_ours(owner) for name in vars(owner)}
    return sorted(name for name in names if name[0] != "_")


def _record_python():
    record, seen = {}, {}
    for name in _public_modules():
        module = resolve(name)
        record[name] = None
        for attribute in _public_names(module):
            path, value = f"{name}:{attribute}", getattr(module, attribute)
            record[path] = describe(value)
            if seen.setdefault(id(value), path) == path and not inspect.isroutine(value):
                for member in _members(value):
                    record[f"{path}.{member}"] = describe(getattr(value, member))
    return record


if __name__ == "__main__":
    record = {flag: describe_flag(flag) for flag in sys.argv[1:]} | _record_python()
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in record.items()]
    print("{", ",\n".join(lines), "}", sep="\n")
