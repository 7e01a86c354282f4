"""Builds Events from documents without validating or deep-copying them.

A plan is prepared once from a document, and each build of it makes a detached Event. A plan is a
tuple: the number of the builder for the event's shape, then the strings, bytes and numbers that it
takes, and a tuple of plans for each collection. The garbage collector stops tracking such tuples,
one level of nesting a pass, so a large cache adds little to its pauses. A document with anything
unusual goes through pydantic instead, and its plan is the Event itself.
"""

import copy
import enum
import functools
import marshal
import types
from collections.abc import Callable, Iterable
from typing import Any, Union, get_args, get_origin

from google.adk.events import Event
from pydantic import BaseModel

from ..events import Document, validate
from . import builders
from .builders import Shape, UnusualError

Plan = tuple[Any, ...] | Event

_LONGEST_SHARED = 40

Put = Callable[[Any], None]
Prepare = Callable[[Any, Put], Shape]
"""Puts the values of a part of a document in the plan, and returns the shape of that part."""


def prepare(document: Document) -> Plan:
    try:
        return _plan(functools.partial(_prepare_model, Event), document)
    except UnusualError:
        return validate(copy.deepcopy(document))


def build(plan: Plan) -> Event:
    if isinstance(plan, tuple):
        event: Event = builders.by_number[plan[0]](plan)
        return event
    return copy.deepcopy(plan)


def build_all(plans: Iterable[Plan]) -> list[Event]:
    return [build(plan) for plan in plans]


def _plan(prepare_value: Prepare, value: Any) -> tuple[Any, ...]:
    values: list[Any] = []
    shape = prepare_value(value, values.append)
    return builders.number_of(shape), *values


def _preparer(annotation: Any) -> Prepare:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Union, types.UnionType):
        choices = [choice for choice in arguments if choice is not type(None)]
        if len(choices) == 1:
            return _preparer(choices[0])
    elif annotation is Any or (origin is dict and arguments == (str, Any)):
        return _prepare_free_form
    elif origin in (list, set):
        return functools.partial(_prepare_collection, origin, _preparer(arguments[0]))
    elif origin is dict and arguments[0] is str:
        return functools.partial(_prepare_mapping, _preparer(arguments[1]))
    elif annotation in (str, bytes, int, float, bool):
        return functools.partial(_prepare_scalar, annotation)
    elif isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return functools.partial(_prepare_model, annotation)
    elif isinstance(annotation, type) and issubclass(annotation, enum.Enum):
        return functools.partial(_prepare_enum, annotation, [each.value for each in annotation])
    raise UnusualError


@functools.lru_cache(1024)
def _field_preparers(model: type[BaseModel], names: tuple[str, ...]) -> dict[str, Prepare]:
    validators = model.__pydantic_decorators__.field_validators.values()
    converted = {name for validator in validators for name in validator.info.fields}
    if converted.intersection((*names, "*")):
        raise UnusualError
    # Names that this ADK does not know, written by a newer one, are passed over.
    fields = model.model_fields
    return {name: _preparer(fields[name].annotation) for name in names if name in fields}


def _prepare_model(model: type[BaseModel], document: Any, put: Put) -> Shape:
    preparers = _field_preparers(model, tuple(_exactly(dict, document)))
    shapes = [prepare_field(document[name], put) for name, prepare_field in preparers.items()]
    return builders.Model(model, tuple(preparers), tuple(shapes))


def _prepare_scalar(kind: type, value: Any, put: Put) -> Shape:
    _exactly(kind, value)
    put(_shared(value) if kind is str and len(value) <= _LONGEST_SHARED else value)
    return builders.AS_IS


@functools.lru_cache(256)
def _shared(text: str) -> str:
    """One object for a role, an author or an invocation id. sys.intern might never free it."""
    return text


def _prepare_free_form(value: Any, put: Put) -> Shape:
    put(marshal.dumps(value))  # it copies at C speed, and its bytes never leave this process
    return builders.MARSHALLED


def _prepare_enum(kind: type[enum.Enum], values: list[Any], value: Any, put: Put) -> Shape:
    if value not in values:
        raise UnusualError
    put(values.index(value))
    return kind


def _prepare_collection(kind: type, prepare_item: Prepare, items: Any, put: Put) -> Shape:
    if len(_exactly(list, items)) == 1 and kind is list:  # the parts of most events
        return builders.ListOfOne(prepare_item(items[0], put))
    # Each item has a plan of its own, or every length and mixture would be a new shape.
    put(tuple([_plan(prepare_item, item) for item in items]))
    return builders.LIST if kind is list else builders.SET


def _prepare_mapping(prepare_item: Prepare, mapping: Any, put: Put) -> Shape:
    pairs = [(key, _plan(prepare_item, item)) for key, item in _exactly(dict, mapping).items()]
    put(tuple([each for pair in pairs for each in pair]))
    return builders.MAPPING


def _exactly(kind: type, value: Any) -> Any:
    if type(value) is not kind:
        raise UnusualError
    return value
