"""An event as a document: its fields by name, without those left empty, bytes kept as bytes."""

import enum
import functools
import logging
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar, get_args

from google.adk.events import Event
from pydantic import BaseModel, ValidationError

from .._common.limits import check_before_copying
from .values import clean_text, plain, plain_key

logger = logging.getLogger("redis_sessions")

Document = dict[str, Any]
Model = TypeVar("Model", bound=BaseModel)

# Declared as Any to spare ADK an import; the values are AuthConfig models.
_TYPED_DESPITE_ANY = {"requested_auth_configs"}
_DEEPEST_DECLARED = 10
_KEPT_AS_IS = frozenset({int, float, bool, bytes})


class _Fields(NamedTuple):
    """The fields of one model class that need special care in a document."""

    free_form: frozenset[str]
    none_matters: tuple[str, ...]
    empty_by_default: frozenset[str]
    aliases: Mapping[str, str]


def _mentions_any(annotation: Any) -> bool:
    return annotation is Any or any(map(_mentions_any, get_args(annotation)))


@functools.cache
def _fields_of(model: type[BaseModel]) -> _Fields:
    fields = model.model_fields
    by_name = model.model_config.get("populate_by_name")
    return _Fields(
        frozenset(name for name, field in fields.items() if _mentions_any(field.annotation))
        - _TYPED_DESPITE_ANY,
        tuple(
            name
            for name, field in fields.items()
            if field.default is not None and type(None) in get_args(field.annotation)
        ),
        frozenset(
            name
            for name, field in fields.items()
            if field.default == "" or (field.default_factory and field.annotation is not float)
        ),
        {name: field.alias for name, field in fields.items() if field.alias and not by_name},
    )


def to_document(event: Event, delta: Mapping[str, Any], max_bytes: int = 0) -> Document:
    """`delta`, already plain, stands in for the event's own."""
    document = document_of(event, max_bytes)
    return with_delta(document, delta) if delta else document


def with_delta(document: Document, delta: Mapping[str, Any]) -> Document:
    return document | {"actions": document.get("actions", {}) | {"state_delta": delta}}


def document_of(model: BaseModel, max_bytes: int = 0) -> Document:
    """With `max_bytes`, it refuses a field that is too large even to convert."""
    free_form, none_matters, empty_by_default, aliases = _fields_of(type(model))
    document: Document = {}
    values = model.__dict__
    for name, value in values.items():
        if value is None or name == "state_delta":
            continue
        if name in empty_by_default and type(value) is dict and not value:
            continue  # most of EventActions; worth sparing the calls below
        if name in free_form:
            if max_bytes:
                check_before_copying(f"The field {name}", [value], max_bytes)
            value = plain(value, in_event=True)
        elif type(value) is not str or not value.isascii():
            value = _typed(value, max_bytes)
        if value or name not in empty_by_default:
            document[name] = value
    for name in none_matters:
        if values.get(name) is None:
            document[name] = None
    if aliases:
        document = {aliases.get(name, name): value for name, value in document.items()}
    if model.__pydantic_extra__:
        document |= plain(model.__pydantic_extra__, in_event=True)
    return document


def _typed(value: Any, max_bytes: int = 0, depth: int = 0) -> Any:
    kind = type(value)
    if kind in _KEPT_AS_IS:
        return value
    if kind in (list, dict) and depth >= _DEEPEST_DECLARED:
        return plain(value, in_event=True, depth=depth)  # it was assigned past validation
    if kind is list:
        return [_typed(item, max_bytes, depth + 1) for item in value]
    if hasattr(kind, "__pydantic_fields__"):  # a model; isinstance is slow on those
        return document_of(value, max_bytes)
    if kind is str:
        return clean_text(value)
    if kind is dict:
        return {plain_key(key): _typed(item, max_bytes, depth + 1) for key, item in value.items()}
    if isinstance(value, enum.Enum):
        return value.value
    if kind is set:
        return sorted(map(_typed, value))
    return plain(value, in_event=True)


def validate(document: Document) -> Event:
    return model_from(document, Event)


def model_from(document: Document, kind: type[Model]) -> Model:
    """Loads a document, pruning from it what this version of ADK does not understand."""
    while True:
        try:
            return kind.model_validate(document)
        except ValidationError as error:
            problem = error.errors(include_input=False)[0]
            if not _prune(document, problem["loc"]):
                raise
            if problem["type"] != "extra_forbidden":
                logger.warning(
                    "This ADK cannot load %s of a stored %s.", problem["loc"], kind.__name__.lower()
                )


def _prune(node: Any, path: Sequence[str | int]) -> bool:
    """Removes the deepest field that exists along `path`."""
    if not path:
        return False
    step, rest = path[0], path[1:]
    if isinstance(node, list):
        return isinstance(step, int) and _prune(node[step], rest)
    if not isinstance(node, dict) or step not in node:
        return False
    if not _prune(node[step], rest):
        del node[step]
    return True
