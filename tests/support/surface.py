"""Lists what programs can be written against, which is what the reference shows.

`python tests/support/surface.py` prints it.
"""

import ast
import importlib.util
import re
from pathlib import Path
from typing import get_args

import typer

import seamkit
from seamkit.cli import build_app
from seamkit.config.settings import Settings
from seamkit.runtime.catalog import known_types

CODE = re.compile(r"\b(?:ERR_|INTEGRATION\.(?:<SERVICE>\.)?)[A-Z][A-Z0-9_.]*[A-Z]\b")

_generator = Path(__file__).parents[2] / "docs/make_reference.py"
_spec = importlib.util.spec_from_file_location("make_reference", _generator)
reference = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(reference)


def python_api():
    for name in seamkit.__all__:
        value = getattr(seamkit, name)
        yield f"python {name}{parameters(reference.callable_part(value))}"
        for member in reference.members(value) if isinstance(value, type) else ():
            yield f"python {name}.{member}{parameters(reference.method_of(value, member))}"


def parameters(function):
    return reference.bare_parameters(function) if function else ""


def commands():
    for name, command in reference.all_commands(typer.main.get_command(build_app()), "seamkit"):
        yield f"command {name}"
        for parameter in command.params:
            yield from (f"command {name} {option}" for option in parameter.opts + parameter.secondary_opts)


def settings(model, prefix=""):
    for name, field in model.model_fields.items():
        yield f"setting {prefix}{name}"
        for inner in (field.annotation, *get_args(field.annotation)):
            if reference.is_model(inner):
                yield from settings(inner, f"{prefix}{name}.")
            elif isinstance(inner, str):
                yield f"setting {prefix}{name} = {inner}"


def service_types():
    for kind, service in known_types().items():
        yield from settings(service.config_class, f"services.<{kind}>.")
        yield f"code INTEGRATION.{service.code}.*"
        yield from (f"export {kind} {{{name}}}" for name in service.export_fields)
        yield from (f"bridge {kind} SEAMKIT_<KEY>_{name}" for name in service.bridge_variables)
        yield from (f"marker seamkit({kind}, {name}=)" for name in service.test_options)


def plugin():
    options, markers, fixtures = reference.pytest_additions()
    yield from (f"option {option.partition('=')[0]}" for option in options)
    yield from (f"fixture {name}" for name in fixtures)
    yield from (f"marker {marker.removeprefix('@pytest.mark.').partition('(')[0]}" for marker in markers)


def error_codes():
    """Every code that the source spells out, with <SERVICE> where it takes a service's."""
    for path in reference.SOURCE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.JoinedStr | ast.Constant):
                yield from CODE.findall(re.sub(r"\{[^{}]*\.code\}", "<SERVICE>", ast.unparse(node)))


def surface():
    codes = (f"code {code}" for code in error_codes())
    groups = (python_api(), commands(), settings(Settings), service_types(), plugin(), codes)
    return sorted({line for group in groups for line in group})


if __name__ == "__main__":
    print(*surface(), sep="\n")
