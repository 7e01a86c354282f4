"""Compiles a function for each shape of event, as dataclasses compiles an __init__.

The source is made of ADK's own field names. No stored text enters it.
"""

import enum
import functools
import logging
import marshal
from collections.abc import Callable
from typing import Any, NamedTuple

from pydantic import BaseModel

from ..._common.locks import new_mutex

logger = logging.getLogger("redis_sessions")

# Builders are never freed, and cache_bytes does not count them.
_MOST_BUILDERS = 1024


class UnusualError(Exception):
    """No builder makes this value."""


class Model(NamedTuple):
    """The shape of a pydantic model: its class, and the shapes of its fields."""

    model: type[BaseModel]
    given: tuple[str, ...]
    shapes: tuple["Shape", ...]


class ListOfOne(NamedTuple):
    """The shape of a list with exactly one item."""

    item: "Shape"


# These shapes are source text around one value of the plan. An enum takes its member's index.
AS_IS = "{0}"
MARSHALLED = "loads({0})"
LIST = "[*map(build, {0})]"
SET = "{{*map(build, {0})}}"
MAPPING = "dict(zip({0}[::2], map(build, {0}[1::2])))"

Shape = Model | ListOfOne | type[enum.Enum] | str

# Plans refer to builders by number: a reference to the function itself would keep them tracked.
by_number: dict[int, Callable[[tuple[Any, ...]], Any]] = {}
_numbers: dict[Shape, int] = {}
_compiling = new_mutex()


class _Blank(BaseModel):
    """Takes plain assignments, which are far faster than pydantic's, and then changes class."""

    __setattr__ = object.__setattr__
    __delattr__ = object.__delattr__  # Python takes its fast path only if both are object's


def build(plan: tuple[Any, ...]) -> Any:
    return by_number[plan[0]](plan)


def number_of(shape: Shape) -> int:
    with _compiling:
        number = _numbers.get(shape)
        if number is None:
            number = len(by_number)
            if number == _MOST_BUILDERS:
                raise UnusualError
            by_number[number] = _Source().compile(shape)
            _numbers[shape] = number
            if len(by_number) == _MOST_BUILDERS:
                logger.warning(
                    "This process has read events with %d different sets of fields. "
                    "Those with any other set will be slower to read.",
                    _MOST_BUILDERS,
                )
        return number


@functools.cache
def _defaults(model: type[BaseModel]) -> dict[str, Any]:
    return {name: field.default for name, field in model.model_fields.items()}


class _Source:
    """The source text of one builder, while it is being written."""

    def __init__(self) -> None:
        self._values = ["_"]
        self._lines: list[str] = []
        self._globals: dict[str, Any] = {
            "build": build,
            "loads": marshal.loads,
            "new": object.__new__,
            "Blank": _Blank,
        }

    def compile(self, shape: Shape) -> Any:
        result = self._expression(shape)
        body = [f"[{', '.join(self._values)}] = plan", *self._lines, f"return {result}"]
        exec("\n    ".join(["def builder(plan):", *body]), self._globals)
        return self._globals["builder"]

    def _expression(self, shape: Shape) -> str:
        if isinstance(shape, Model):
            return self._model(shape)
        if isinstance(shape, ListOfOne):
            return f"[{self._expression(shape.item)}]"
        value = f"value{len(self._values)}"
        self._values.append(value)
        return shape.format(value) if isinstance(shape, str) else f"{self._name([*shape])}[{value}]"

    def _model(self, shape: Model) -> str:
        model, add = shape.model, self._lines.append
        fits_a_blank = model.__basicsize__ == _Blank.__basicsize__  # not with slots of its own
        if not fits_a_blank or model.model_config.get("extra") == "allow":
            raise UnusualError
        instance, fields = f"instance{len(self._lines)}", f"fields{len(self._lines)}"
        defaults = _defaults(model)
        add(f"{instance} = new(Blank)")
        add(f"{instance}.__dict__ = {fields} = {self._name(defaults)}.copy()")
        add(f"{instance}.__pydantic_fields_set__ = {set(shape.given)!r}")
        add(f"{instance}.__pydantic_extra__ = {instance}.__pydantic_private__ = None")
        add(f"{instance}.__class__ = {self._name(model)}")
        for name, field_shape in zip(shape.given, shape.shapes, strict=True):
            add(f"{fields}[{name!r}] = {self._expression(field_shape)}")
        for name, field in model.model_fields.items():
            if name in shape.given:
                continue
            if field.default_factory:
                add(f"{fields}[{name!r}] = {self._made_by(field.default_factory)}")
            elif not isinstance(field.default, str | int | float | None):
                raise UnusualError  # required, or mutable
        if model.__pydantic_post_init__:
            add(f"{instance}.model_post_init(None)")
        return instance

    def _made_by(self, factory: Any) -> str:
        if isinstance(factory, type) and issubclass(factory, BaseModel):
            return self._model(Model(factory, (), ()))
        return "{}" if factory is dict else f"{self._name(factory)}()"

    def _name(self, thing: object) -> str:
        name = f"global{len(self._globals)}"
        self._globals[name] = thing
        return name
