"""The service's options, from keywords, URL parameters and the environment."""

import inspect
import math
import os
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from typing import Annotated, Any, Literal, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    SecretStr,
    TypeAdapter,
    ValidationError,
    field_validator,
)
from redis.credentials import CredentialProvider

ENCRYPTION_KEYS_VARIABLE = "REDIS_SESSIONS_ENCRYPTION_KEYS"
ARCHIVE_VARIABLE = "REDIS_SESSIONS_ARCHIVE"

PolicyName = Literal["overwrite", "merge", "add", "reject"]
Policy = PolicyName | Callable[[Any, Any, Any], Any]
POLICY_NAMES: tuple[str, ...] = get_args(PolicyName)

_CENTURY = 100 * 365 * 86400


def _to_seconds(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("give seconds or a timedelta")
    return value.total_seconds() if isinstance(value, timedelta) else value


Seconds = Annotated[float, Field(gt=0, le=_CENTURY), BeforeValidator(_to_seconds)]
_SECONDS: TypeAdapter[float] = TypeAdapter(Seconds)


class Options(BaseModel):
    """Every option, with its default and its bounds. docs/reference/options.md explains them."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", arbitrary_types_allowed=True, hide_input_in_errors=True
    )

    prefix: str = Field("rs", pattern=r"^[A-Za-z0-9_.:-]{1,64}$")
    ttl: Seconds | None = None
    user_ttl: Seconds | None = None
    conflicts: dict[str, Policy] = {}
    cache_bytes: int = Field(128 * 2**20, ge=0)
    share_events: bool = False
    partitions: int = Field(1, ge=1, le=256)
    wait_replicas: Literal["auto"] | NonNegativeInt = "auto"
    allow_eviction: bool = False
    call_timeout: Seconds = 15
    max_connections: int = Field(50, ge=1)
    feed_length: int = Field(1000, ge=1, le=10**7)
    feed_ttl: Seconds = 3600
    max_event_bytes: int = Field(32 * 2**20, ge=1, le=256 * 2**20)
    max_artifact_bytes: int = Field(32 * 2**20, ge=1, le=256 * 2**20)
    encryption_keys: tuple[SecretStr, ...] = ()
    archive: SecretStr | None = None
    credential_provider: CredentialProvider | None = Field(None, repr=False)

    @field_validator("conflicts", mode="before")
    @classmethod
    def _name_the_policies(cls, conflicts: object) -> object:
        if isinstance(conflicts, Mapping):
            for pattern, policy in conflicts.items():
                if not callable(policy) and policy not in POLICY_NAMES:
                    raise ValueError(f"{pattern!r} needs {', '.join(POLICY_NAMES)} or a function")
                if inspect.iscoroutinefunction(policy):
                    raise ValueError(f"{pattern!r} needs a plain function, not an async one")
        return conflicts

    @field_validator("wait_replicas", mode="wrap")
    @classmethod
    def _name_the_choices(cls, value: object, validate: Callable[[object], object]) -> object:
        try:
            return validate(value)
        except ValidationError:
            raise ValueError("give auto, or a whole number from 0") from None

    @field_validator("encryption_keys", mode="before")
    @classmethod
    def _split_keys(cls, keys: object) -> object:
        return keys.replace(",", " ").split() if isinstance(keys, str) else keys or ()


_KEYWORD_ONLY = {"conflicts", "encryption_keys", "archive", "credential_provider"}
URL_OPTIONS = frozenset(Options.model_fields.keys() - _KEYWORD_ONLY | set(POLICY_NAMES))


def read_options(parameters: Iterable[tuple[str, str]], keywords: Mapping[str, Any]) -> Options:
    """Keywords win over URL parameters, and their policies are matched first."""
    values: dict[str, Any] = {
        "encryption_keys": os.environ.get(ENCRYPTION_KEYS_VARIABLE),
        "archive": os.environ.get(ARCHIVE_VARIABLE) or None,
    }
    url_policies: dict[str, str] = {}
    for name, value in parameters:
        if name not in POLICY_NAMES:
            values[name] = value
        elif not value:
            raise ValueError(f"The URL parameter {name!r} needs a state key or a glob")
        else:
            url_policies.setdefault(value, name)
    given = dict(keywords)
    # What os.getenv gives for another, unset variable must not turn encryption off. [] does.
    for name in ("encryption_keys", "archive"):
        if given.get(name) in (None, ""):
            given.pop(name, None)
    try:
        options = Options(**values | given)
    except ValidationError as error:
        problems = (f"{problem['loc'][0]}: {problem['msg']}" for problem in error.errors())
        message = "; ".join(problems).replace("Extra inputs are not permitted", "no such option")
        raise ValueError(f"Invalid option {message}") from None
    check_archive(options)
    later = {glob: name for glob, name in url_policies.items() if glob not in options.conflicts}
    return options.model_copy(update={"conflicts": options.conflicts | later})


def check_archive(options: Options) -> None:
    if options.allow_eviction and options.archive:
        raise ValueError(
            "allow_eviction cannot be combined with an archive, which relies on Redis to say "
            "which rows are needed. Set maxmemory-policy to noeviction, and leave it out."
        )


def seconds(what: str, duration: object) -> float:
    try:
        return _SECONDS.validate_python(duration)
    except ValidationError:
        raise ValueError(f"{what} must be a positive number of seconds or a timedelta") from None


def wait_seconds(what: str, duration: object) -> float:
    return 0 if duration in (0, timedelta(0)) else seconds(what, duration)


def milliseconds(duration: float | None) -> int:
    return math.ceil(duration * 1000) if duration else 0
