"""Builds Events from documents without validating or deep-copying them.

A plan is prepared once from a document, and each build of it makes a detached Event. A plan is one
flat tuple of strings, bytes and numbers, in the order that a build takes them. The garbage
collector stops tracking such a tuple on first sight, so a large cache does not lengthen its pauses.

Each shape, a model class with one set of given fields, gets a builder function, compiled from ADK's
own annotations as dataclasses compiles an __init__. No stored text enters that source. A document
with anything unusual goes through pydantic instead, and its plan is the Event itself.
"""

import copy
import enum
import functools
import gc
import itertools
import marshal
import types
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Union, get_args, get_origin

from google.adk.events import Event
from pydantic import BaseModel

from .events import Document, validate

Plan = tuple[Any, ...] | Event

Put = Callable[[Any], None]
Prepare = Callable[[Any, Put], None]

_BUILDER = """
def build(plan):
    fields = defaults.copy()
    {assignments}
    instance = new(model)
    set_fields(instance, fields)
    set_given(instance, given.copy())
    set_extra(instance, None)
    set_private(instance, None)
    {post_init}
    return instance
"""

# Plans refer to builders by number: a reference to the function itself would keep them tracked.
_numbered: dict[int, Any] = {}
_numbers = itertools.count()

_BUILDER_GLOBALS = {
    "numbered": _numbered,
    "loads": marshal.loads,
    "new": object.__new__,
    "set_fields": vars(BaseModel)["__dict__"].__set__,
    "set_given": vars(BaseModel)["__pydantic_fields_set__"].__set__,
    "set_extra": vars(BaseModel)["__pydantic_extra__"].__set__,
    "set_private": vars(BaseModel)["__pydantic_private__"].__set__,
}


class _UnusualError(Exception):
    pass


class _Recipe(NamedTuple):
    prepare: Prepare
    source: str
    """An expression that builds the value from `plan`, an iterator."""


def prepare(document: Document) -> Plan:
    parts: list[Any] = []
    try:
        _prepare_model(Event, document, parts.append)
    except _UnusualError:
        return validate(copy.deepcopy(document))
    return tuple(parts)


def build(plan: Plan) -> Event:
    if isinstance(plan, tuple):
        parts = iter(plan)
        event: Event = _numbered[next(parts)](parts)
        return event
    return copy.deepcopy(plan)


def build_all(plans: Iterable[Plan]) -> list[Event]:
    if not gc.isenabled():  # perhaps by another thread, which may turn it on at any moment
        return list(map(build, plans))
    # None of this can be garbage yet. Left on, the collector would walk it again and again, and
    # promote it to the oldest generation, whose growth is what brings on full collections.
    gc.disable()
    try:
        return list(map(build, plans))
    finally:
        gc.enable()


def _prepare_model(model: type[BaseModel], document: Any, put: Put) -> None:
    builder, preparers = _shape(model, tuple(_exactly(dict, document)))
    put(builder)
    for name, prepare in preparers:
        prepare(document[name], put)


@functools.cache
def _shape(model: type[BaseModel], names: tuple[str, ...]) -> tuple[int, list[tuple[str, Prepare]]]:
    """The number of its builder, and how to prepare each field."""
    fields = model.model_fields
    validators = model.__pydantic_decorators__.field_validators.values()
    converted = {name for validator in validators for name in validator.info.fields}
    if model.model_config.get("extra") == "allow" or converted.intersection((*names, "*")):
        raise _UnusualError
    # Names that this ADK does not know, written by a newer one, are passed over.
    recipes = {name: _recipe(fields[name].annotation) for name in names if name in fields}
    sources = {name: recipe.source for name, recipe in recipes.items()}
    for name, field in fields.items():
        if name in recipes:
            continue
        if field.default_factory:
            sources[name] = _factory_source(field.default_factory)
        elif not isinstance(field.default, str | int | float | None):
            raise _UnusualError  # required, or mutable
    builder = _compile(model, sources, given=set(recipes))
    return _number(builder), [(name, recipe.prepare) for name, recipe in recipes.items()]


def _compile(model: type[BaseModel], sources: dict[str, str], given: set[str]) -> Any:
    text = _BUILDER.format(
        assignments="; ".join(f"fields[{name!r}] = {source}" for name, source in sources.items()),
        post_init="instance.model_post_init(None)" if model.__pydantic_post_init__ else "",
    )
    defaults = {name: field.default for name, field in model.model_fields.items()}
    names = _BUILDER_GLOBALS | {"model": model, "defaults": defaults, "given": given}
    exec(text, names)
    return names["build"]


def _number(thing: object) -> int:
    number = next(_numbers)
    _numbered[number] = thing
    return number


def _factory_source(factory: Any) -> str:
    if isinstance(factory, type) and issubclass(factory, BaseModel):
        return f"numbered[{_shape(factory, ())[0]}](plan)"
    return "{}" if factory is dict else f"numbered[{_number(factory)}]()"


def _recipe(annotation: Any) -> _Recipe:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Union, types.UnionType):
        choices = [choice for choice in arguments if choice is not type(None)]
        if len(choices) == 1:
            return _recipe(choices[0])
    elif annotation is Any or (origin is dict and arguments == (str, Any)):
        # marshal makes the copy at C speed. Its bytes never leave this process.
        return _Recipe(lambda value, put: put(marshal.dumps(value)), "loads(next(plan))")
    elif origin in (list, set):
        return _collection_recipe(origin, _recipe(arguments[0]))
    elif origin is dict and arguments[0] is str:
        return _mapping_recipe(_recipe(arguments[1]))
    elif annotation in (str, bytes, int, float, bool):
        return _Recipe(lambda value, put: put(_exactly(annotation, value)), "next(plan)")
    elif isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return _Recipe(functools.partial(_prepare_model, annotation), "numbered[next(plan)](plan)")
    elif isinstance(annotation, type) and issubclass(annotation, enum.Enum):
        return _enum_recipe(list(annotation))
    raise _UnusualError


def _collection_recipe(collection: Any, item: _Recipe) -> _Recipe:
    def prepare(items: Any, put: Put) -> None:
        put(len(_exactly(list, items)))
        for each in items:
            item.prepare(each, put)

    source = f"[{item.source} for _ in range(next(plan))]"
    return _Recipe(prepare, source if collection is list else f"set({source})")


def _mapping_recipe(item: _Recipe) -> _Recipe:
    def prepare(mapping: Any, put: Put) -> None:
        put(len(_exactly(dict, mapping)))
        for key, each in mapping.items():
            put(key)
            item.prepare(each, put)

    return _Recipe(prepare, f"{{next(plan): {item.source} for _ in range(next(plan))}}")


def _enum_recipe(members: list[enum.Enum]) -> _Recipe:
    values = [member.value for member in members]

    def prepare(value: Any, put: Put) -> None:
        if value not in values:
            raise _UnusualError
        put(values.index(value))

    return _Recipe(prepare, f"numbered[{_number(members)}][next(plan)]")


def _exactly(kind: type, value: Any) -> Any:
    if type(value) is not kind:
        raise _UnusualError
    return value
