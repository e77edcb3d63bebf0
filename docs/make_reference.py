"""Writes the four pages of docs/reference/ from the code. Run it as `python docs/make_reference.py`."""

import ast
import inspect
import json
import os
import re
import subprocess
import sys
import tempfile
import tomllib
from enum import EnumType
from fnmatch import fnmatchcase
from functools import cache, cached_property
from itertools import takewhile
from pathlib import Path
from typing import Annotated, Literal, get_args, get_origin

import typer
from pydantic import BaseModel

import seamkit
from seamkit.cli import build_app
from seamkit.config.settings import Settings
from seamkit.runtime.catalog import known_types

SOURCE = Path(seamkit.__file__).parent
FOLDER = Path(__file__).parent / "reference"


def pages():
    """Return the text of each page, by file name."""
    notice = "<!-- Written from the code by docs/make_reference.py. Do not edit. -->"
    writers = {"settings": settings_page, "commands": commands_page, "errors": errors_page, "api": api_page}
    return {
        f"{name}.md": "\n\n".join(filter(None, [notice, *write()])) + "\n" for name, write in writers.items()
    }


# Markdown


def table(headings, rows):
    def line(cells):
        return "| " + " | ".join(" ".join(cell.split()).replace("|", r"\|") for cell in cells) + " |"

    return "\n".join([line(headings), "|---" * len(headings) + "|", *map(line, rows)])


def prose(text):
    """Escape each `<` outside code, which Markdown would take for HTML."""
    return re.sub(r"(?m)(`[^`]*`|^    .*)|<", lambda match: match[1] or r"\<", text)


def code_list(names):
    return ", ".join(f"`{name}`" for name in names)


# Comments in the source


@cache
def attribute_comments(cls):
    """Return the `#:` comment above each attribute that the class's body or its `__init__` assigns."""
    lines, _ = inspect.getsourcelines(cls)
    body = ast.parse("".join(lines)).body[0].body
    statements = list(body)
    for node in body:
        if getattr(node, "name", "") == "__init__":
            statements += ast.walk(node)
    comments = {}
    for node in statements:
        if isinstance(node, ast.Assign | ast.AnnAssign):
            above = (line.strip() for line in reversed(lines[: node.lineno - 1]))
            comment = [line[2:].strip() for line in takewhile(lambda line: line.startswith("#:"), above)]
            target = ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target)
            for name in re.findall(r"^\w+$" if node in body else r"(?<=\bself\.)\w+", target):
                comments[name] = comments.get(name) or " ".join(reversed(comment))
    return comments


def own_bases(cls):
    """Return the class and those of its bases that are seamkit's."""
    return [base for base in cls.__mro__ if base.__module__.startswith("seamkit.")]


def comment_of(cls, name):
    """Return an attribute's comment, from the nearest class that gives it one."""
    return next(filter(None, (attribute_comments(base).get(name) for base in own_bases(cls))), "")


# settings.md

TYPE_WORDS = {
    str: "string", int: "integer", float: "number", bool: "boolean", Path: "path",
    dict: "table", list: "list", tuple: "list",
}  # fmt: skip


def settings_page():
    yield "# Settings"
    yield (
        "These are the keys of `[tool.seamkit]` in `pyproject.toml`. A dot in a key leads into a table. "
        "[Configuration](../configuration.md) shows how to use them and how variables override them."
    )
    yield "## Top-level settings"
    yield settings_table(settings_of(Settings))
    yield "## Every service"
    yield (
        "Each `[tool.seamkit.services.<key>]` table takes these keys, and those of its type below. "
        "Its `export` values may hold `{url}`, `{host}` and `{port}`. For a type that has a server, "
        "the variable `SEAMKIT_<KEY>_URL` bridges the service to one that is already running."
    )
    common = list(settings_of(seamkit.ServiceConfig))
    yield settings_table(common)
    for kind, service in sorted(known_types().items()):
        yield f"## {kind}"
        own = [row for row in settings_of(service.config_class) if row not in common]
        yield settings_table(own) if own else "This type has no keys of its own."
        extras = {
            'Keys that need `server = "dedicated"`': service.dedicated_keys,
            "Further export placeholders": [f"{{{name}}}" for name in service.export_fields],
            "Further bridge variables": [f"SEAMKIT_<KEY>_{name}" for name in service.bridge_variables],
            "Options of `@pytest.mark.seamkit`": service.test_options,
        }
        yield "\n".join(f"- {title}: {code_list(names)}." for title, names in extras.items() if names)


def settings_table(rows):
    return table(["Key", "Type", "Default", "Meaning"], rows)


def settings_of(model, prefix=""):
    """Yield the key, type, default and comment of each field, and of the fields of its inner tables."""
    for name, field in model.model_fields.items():
        key = prefix + (field.alias or name)
        yield f"`{key}`", type_text(field.annotation), default_text(field), prose(comment_of(model, name))
        for inner, path in inner_models(field.annotation):
            yield from settings_of(inner, f"{key}{path}.")


def is_model(annotation):
    return isinstance(annotation, type) and issubclass(annotation, BaseModel)


def inner_models(annotation):
    """Return the models in an annotation, each with `.<name>` if the user names its tables."""
    if is_model(annotation):
        return [(annotation, "")]
    step = ".<name>" if get_origin(annotation) is dict else ""
    found = (pair for argument in get_args(annotation) for pair in inner_models(argument))
    return list(dict.fromkeys((model, step + path) for model, path in found))


def type_text(annotation):
    """Say in TOML's words what an annotation allows."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return type_text(arguments[0])
    if origin is Literal:
        return code_list(map(json.dumps, arguments))
    if origin in (list, tuple, dict):
        item = arguments[-1] if origin is dict else arguments[0]
        return f"{TYPE_WORDS[origin]} ({type_text(item)})"
    if arguments:
        return " or ".join(dict.fromkeys(type_text(part) for part in arguments if part is not type(None)))
    return "table" if is_model(annotation) else TYPE_WORDS.get(annotation, "any")


def default_text(field):
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    if isinstance(value, BaseModel) or value in (None, "", (), [], {}):
        return "none"
    return f"`{json.dumps(value, default=str)}`"


# commands.md


def commands_page():
    root = typer.main.get_command(build_app())
    yield "# Commands"
    yield root.epilog
    for name, command in all_commands(root, "seamkit"):
        yield f"## {name}"
        yield prose(inspect.cleandoc(command.help or ""))
        if command.params:
            yield table(["Argument or option", "Default", "Meaning"], map(parameter_row, command.params))
    options, markers, fixtures = pytest_additions()
    yield "## pytest options"
    yield table(["Option", "Meaning"], described(options))
    yield "## Markers"
    yield table(["Marker", "Meaning"], described(markers))
    yield "## Fixtures"
    yield "Each service's key is also a fixture, which gives that service's [lease](api.md#leases)."
    yield table(["Fixture", "Meaning"], described(fixtures))


def described(meanings):
    return [(f"`{name}`", prose(meaning)) for name, meaning in sorted(meanings.items())]


def all_commands(command, name):
    """Yield the full name of a command and of each one below it, with the command."""
    yield name, command
    for word, below in sorted(getattr(command, "commands", {}).items()):
        yield from all_commands(below, f"{name} {word}")


def parameter_row(parameter):
    value = placeholder(parameter)
    if parameter.param_type_name == "argument":
        usage = value.strip("[].") + ("..." if parameter.nargs == -1 else "")
    else:
        usage = ", ".join(parameter.opts + parameter.secondary_opts)
        usage += "" if parameter.is_flag else f" {value}"
    default = getattr(parameter.default, "value", parameter.default)  # A choice is an enum's member.
    shown = f"`{default}`" if default else ""
    return f"`{usage}`", "required" if parameter.required else shown, prose(parameter.help or "")


def placeholder(parameter):
    """Return what stands for a parameter's value: its choices, or a word in capitals."""
    annotation = parameter.type_descriptor.annotation
    for kind in (annotation, *get_args(annotation)):
        if isinstance(kind, EnumType):
            return "|".join(choice.value for choice in kind)
    return parameter.metavar or parameter.opts[0].lstrip("-").upper()


@cache
def pytest_additions():
    """Ask pytest for the options, markers and fixtures that seamkit adds. Each is a dict of meanings."""
    with tempfile.TemporaryDirectory() as folder:
        own_markers = run_pytest(folder, "--markers")
        Path(folder, "pyproject.toml").write_text("[tool.seamkit]\n")
        options = re.findall(r"(?m)^  (--seamkit\S+)\s+(.+)", run_pytest(folder, "--help"))
        markers = re.findall(r"(?m)^(@pytest\.mark\.\w+(?:\(.*?\))?): (.+)", run_pytest(folder, "--markers"))
        listing = run_pytest(folder, "--fixtures", "--verbose")
    fixtures = re.findall(r"(?m)^([a-z]\w+) .*-- (?!\S*_pytest/).*\n((?:    .*\n)+)", listing)
    return dict(options), {name: text for name, text in markers if name not in own_markers}, dict(fixtures)


def run_pytest(folder, *arguments):
    variables = {name: os.environ[name] for name in ("PATH", "HOME") if name in os.environ}
    variables |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "COLUMNS": "1000"}
    command = [sys.executable, "-m", "pytest", "-p", "seamkit.plugin", *arguments]
    return subprocess.check_output(command, cwd=folder, env=variables, text=True)


# errors.md

ERRORS_OPENING = """\
Every error has a stable code and a cause, and where they are known its evidence and a remedy. Secrets are
masked in all of them. A code that begins with `INTEGRATION.` means that the environment failed, and one that
begins with `ERR_` means that a test or a change broke a rule. In Python they are subclasses of
`seamkit.SeamkitError`, with the attribute `code`. Commands exit with 0 when all is well, 1 on a finding or a
failure, and 2 on unusable input or configuration.

`<SERVICE>` in a code stands for the name of the service's type in capitals, such as `POSTGRES`. For the type
`s3` it is `GARAGE_S3`."""


def errors_page():
    yield "# Error codes"
    yield ERRORS_OPENING
    for heading, prefix in (("Broken rules", "ERR_"), ("Failures of the environment", "INTEGRATION.")):
        rows = [(f"`{code}`", *texts) for code, *texts in error_entries() if code.startswith(prefix)]
        yield f"## {heading}"
        yield table(["Code", "Meaning", "Remedy"], rows)


def error_entries():
    """Return the code, meaning and remedy of every entry in the packages' errors.toml files."""
    files = (tomllib.loads(path.read_text()) for path in SOURCE.rglob("errors.toml"))
    return sorted((code, entry["meaning"], entry["remedy"]) for file in files for code, entry in file.items())


# api.md

#: Each section's opening, and patterns for its names. A name that matches none goes into the last section.
API_SECTIONS = {
    "Waiting and skipping": ("", "eventually* never skip_if_unavailable"),
    "Leases": (
        "A service's fixture gives one of these. Each also has `url`, `host`, `port`, `network`, `restart` "
        "and the other members of [`Lease`](#lease).",
        "",
    ),
    "Errors and warnings": ("", "*Error ServiceUnavailable HealthTimeout RuleViolation Oracle* Leak*"),
    "The lifecycle without pytest": ("", "TestEnvironment ServiceFixture Context HealthPolicy"),
    "Writing a service type": ("Subclass [`Service`](#service) and [`Lease`](#lease).", "*"),
}
#: Members that only seamkit's own code uses.
FOR_SEAMKIT_ONLY = ("Lease.entrance",)


def api_page():
    yield "# Python API"
    yield "Import everything here from `seamkit` itself, as in `from seamkit import eventually`."
    for section, (opening, _) in API_SECTIONS.items():
        yield f"## {section}"
        yield opening
        for name in seamkit.__all__:
            if section_of(name) == section:
                yield from api_entry(name, getattr(seamkit, name))


def section_of(name):
    if is_built_in_lease(getattr(seamkit, name)):
        return "Leases"
    return next(
        section
        for section, (_, patterns) in API_SECTIONS.items()
        if any(fnmatchcase(name, pattern) for pattern in patterns.split())
    )


def is_built_in_lease(value):
    return value.__module__.startswith("seamkit.services.")


def api_entry(name, value):
    yield f"### {name}"
    if function := callable_part(value):
        yield f"```text\n{signature(name, function)}\n```"
    yield prose(inspect.cleandoc(value.__doc__ or ""))
    if not inspect.isclass(value):
        return
    if not is_built_in_lease(value):
        bases = [base.__name__ for base in own_bases(value)[1:] if base.__name__ in seamkit.__all__]
        yield f"It is a subclass of [`{bases[0]}`](#{bases[0].lower()})." if bases else ""
    for member, text in members(value).items():
        method = method_of(value, member)
        title = f"**`{signature(member, method) if method else member}`**"
        yield f"{title}: {prose(text)}" if text else title


def callable_part(value):
    """Return the function or constructor that users call. They never make a built-in lease or a `Launch`."""
    if not inspect.isclass(value):
        return value
    if is_built_in_lease(value) or is_model(value) or value is seamkit.Launch:
        return None
    constructor = value.__new__ if issubclass(value, tuple) else value.__init__
    return constructor if inspect.isfunction(constructor) and own_bases(value) else None


def method_of(cls, name):
    """Return the function behind a method, or None for an attribute or a property."""
    if name in getattr(cls, "__dataclass_fields__", ()):
        return None
    member = inspect.getattr_static(cls, name, None)
    function = getattr(member, "__func__", member)
    return function if inspect.isfunction(function) else None


def members(cls):
    """Return the documentation of each member, by name. What a public base class shows is left out."""
    public_bases = [base for base in own_bases(cls)[1:] if base.__name__ in seamkit.__all__]
    inherited = {name for base in public_bases for name in member_names(base)}
    found = {}
    for base in own_bases(cls):
        for name in member_names(base):
            if name not in inherited or has_further_parameters(cls, name):
                found[name] = found.get(name) or documentation(base, name)
    return {name: text for name, text in found.items() if f"{cls.__name__}.{name}" not in FOR_SEAMKIT_ONLY}


def member_names(cls):
    names = [*attribute_comments(cls), *vars(cls)]
    return [name for name in names if not name.startswith(("_", "model_"))]


def has_further_parameters(cls, name):
    """Whether a lease gives a method of `Lease` parameters for tests to use."""
    own, base = method_of(cls, name), method_of(seamkit.Lease, name)
    return bool(own and base) and len(parameters(own)) > len(parameters(base))


def documentation(cls, name):
    member = vars(cls).get(name)
    if isinstance(member, property | cached_property) or (member and method_of(cls, name)):
        return inspect.cleandoc(member.__doc__ or "")
    return attribute_comments(cls).get(name, "")


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [parameter for parameter in found if parameter.name not in ("self", "cls", "_cls")]


def signature(name, function):
    """Write a signature as the source has it, since each Python prints annotations in its own way."""
    if function.__name__ in ("__init__", "__new__") and function.__code__.co_filename.startswith("<"):
        return name + bare_parameters(function)  # A dataclass's constructor has no source.
    source = inspect.getsource(function)
    node = ast.parse(f"if True:\n{source}" if source[0] == " " else source)
    definition = next(n for n in ast.walk(node) if isinstance(n, ast.FunctionDef | ast.AsyncFunctionDef))
    text = "(" + re.sub(r"^(self|cls)\b(, )?", "", ast.unparse(definition.args)) + ")"
    if definition.returns and function.__name__ != "__init__":
        text += f" -> {ast.unparse(definition.returns)}"
    return f"async {name}{text}" if isinstance(definition, ast.AsyncFunctionDef) else name + text


def bare_parameters(function):
    """Write a function's parameters without annotations, and with `...` for each default."""
    bare = [
        parameter.replace(annotation=parameter.empty, default=...)
        if parameter.default is not parameter.empty
        else parameter.replace(annotation=parameter.empty)
        for parameter in parameters(function)
    ]
    return str(inspect.Signature(bare)).replace("Ellipsis", "...")


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for file_name, page in pages().items():
        (FOLDER / file_name).write_text(page)
