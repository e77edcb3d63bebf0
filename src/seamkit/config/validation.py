"""Checks a table of settings. A failure is one message that names the key and the nearest valid one."""

import re
from collections.abc import Iterable, Iterator, Mapping
from difflib import get_close_matches
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic_core import ErrorDetails

from seamkit.core.errors import ConfigError


class Section(BaseModel):
    """The base of every table under `[tool.seamkit]`."""

    # Validators are built on first use, so that a pytest run pays only for the tables it has.
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True, coerce_numbers_to_str=True)


ModelT = TypeVar("ModelT", bound=BaseModel)


def invalid(cause: str, remedy: str = "") -> ConfigError:
    """The error for a setting that cannot be used."""
    return ConfigError("INTEGRATION.CONFIG_INVALID", cause, remedy=remedy)


def suggest(wrong: object, valid: Iterable[str]) -> str:
    """A sentence that offers the nearest valid name, or lists them all when none is near."""
    names = sorted(valid)
    nearest = get_close_matches(str(wrong), names, n=1, cutoff=0.5)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Valid: {', '.join(names) or 'none'}."


def validate(model: type[ModelT], table: Mapping[str, Any], where: str) -> ModelT:
    """Build `model` from the TOML table at `where`, or raise `ConfigError`."""
    # pydantic-settings takes its own options as keywords that begin with an underscore.
    for key in table:
        if key.startswith("_"):
            raise invalid(f"{where}.{key} is not a setting. {suggest(key, model.model_fields)}")
    try:
        return model(**table)
    except ValidationError as error:
        raise invalid("\n".join(_explain(model, problem, where) for problem in error.errors())) from None


def _explain(model: type[BaseModel], problem: ErrorDetails, where: str) -> str:
    location = problem["loc"]
    path = where + "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location)
    if problem["type"] == "extra_forbidden":
        return (
            f"{path} is not a setting. {suggest(location[-1], _model_at(model, location[:-1]).model_fields)}"
        )
    if problem["type"] == "missing":
        return f"{path} is required."
    if problem["type"] == "literal_error":
        choices = re.findall(r"'([^']*)'", problem["ctx"]["expected"])
        return f"{path} cannot be {problem['input']!r}. {suggest(problem['input'], choices)}"
    reason = problem["msg"].removeprefix("Value error, ")
    reason += "" if reason.endswith(("?", ".")) else "."
    return f"{path} cannot be {problem['input']!r}: {reason}" if location else f"{path}: {reason}"


def _model_at(model: type[BaseModel], location: tuple[int | str, ...]) -> type[BaseModel]:
    for part in location:
        if isinstance(part, str) and part in model.model_fields:
            model = next(_models_in(model.model_fields[part].annotation), model)
    return model


def _models_in(annotation: object) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _models_in(argument)
