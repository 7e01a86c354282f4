"""Recognises the state that must not be sent to a client, shown in a notification or printed."""

import json
import operator
import re
from typing import Any

from google.adk.auth.auth_credential import AuthCredential, AuthCredentialTypes
from pydantic.alias_generators import to_camel

from .. import _adk

MASK = "********"

_PREFIXES = ("secret:", "user:secret:", "app:secret:", "temp:secret:")

_AUTH_TYPES = tuple(
    spelling
    for each in AuthCredentialTypes
    for spelling in (each.value, each.name, each.name.lower())
)
_CREDENTIAL_FIELDS = frozenset(
    {
        *("rawAuthCredential", "exchangedAuthCredential", "requestedAuthConfigs"),
        *("raw_auth_credential", "exchanged_auth_credential", "requested_auth_configs"),
    }
)
_PARTS_OF_A_CREDENTIAL = frozenset(
    spelling
    for name, field in AuthCredential.model_fields.items()
    if name != "auth_type"
    for spelling in (name, field.alias)
)
_SECRET_PARTS = frozenset(
    spelling
    for name in (
        *("access_token", "refresh_token", "id_token", "token", "api_key", "password"),
        *("auth_code", "auth_response_uri", "code_verifier", "client_secret"),
        *("private_key", "private_key_id", "additional_headers"),
    )
    for spelling in (name, to_camel(name))
)
"""Of a credential. The rest is what a page needs to send its user to a login."""
_STATE_FIELDS = frozenset({"state", "stateDelta", "state_delta"})
_QUOTING_FIELDS = frozenset(
    {
        *("error", "detail", "errorMessage", "error_message", "errorDetails", "error_details"),
        *("attributes", "logs", "response"),
    }
)
"""Of errors, traces and tools' results, whose text may have a dict of the state written out."""
_FROM_A_QUOTED_SECRET_ON = re.compile(
    rf"""([{{,]\s*)['"](?:{"|".join(_PREFIXES)})[^'"]*['"]\s*:.*""", re.DOTALL
)
_SIGNS = tuple(
    sign.encode()
    for sign in (
        "secret:",
        *_adk.TOKEN_CACHE_SUFFIXES,
        _adk.CREDENTIAL_CALL,
        "authType",
        "auth_type",
        "AuthCredential",
        "auth_credential",
    )
)


def may_mention_secrets(text: bytes) -> bool:
    """A quick look at JSON, to spare most of it `without_secret_state`."""
    return any(sign in text for sign in _SIGNS)


def parse_json(text: str | bytes) -> Any:
    """An integer that is too long for Python to read stays text, so the rest can be checked."""
    return json.loads(text, parse_int=_int_or_digits)


def _int_or_digits(digits: str) -> int | str:
    try:
        return int(digits)
    except ValueError:
        return digits


def without_secret_state(value: Any, *, may_quote: bool = False) -> Any:
    """For a client, which still needs the rest of a login request."""
    if may_quote and type(value) is str:
        return _FROM_A_QUOTED_SECRET_ON.sub(rf"\1{MASK}", value)
    if type(value) is list:
        return [without_secret_state(item, may_quote=may_quote) for item in value]
    if type(value) is not dict:
        return value
    if _is_credential(value):
        value = _without_secret_parts(value)
    elif _answers_auth_call(value):
        value = value | {"response": {}}  # it may be a bare key, under any name
    return {
        key: _field_without_secrets(key, item, may_quote)
        for key, item in value.items()
        if not _names_a_secret(key)
    }


def _without_secret_parts(value: Any) -> Any:
    if type(value) is not dict:
        return value
    return {k: _without_secret_parts(item) for k, item in value.items() if k not in _SECRET_PARTS}


def _field_without_secrets(name: str, value: Any, may_quote: bool) -> Any:
    if name.startswith(_adk.SPAN_ATTRIBUTE_PREFIX):
        return _span_attribute(value)
    if name in _STATE_FIELDS and type(value) is dict:  # what stays is whole, as it may be sent back
        return {key: item for key, item in value.items() if not is_secret(key, item)}
    return without_secret_state(value, may_quote=may_quote or name in _QUOTING_FIELDS)


def _span_attribute(text: Any) -> Any:
    """The development UI's traces have whole events, as JSON inside a string."""
    try:
        return json.dumps(without_secret_state(parse_json(text), may_quote=True))
    except (TypeError, ValueError):
        return MASK if isinstance(text, str) and may_mention_secrets(text.encode()) else text


def is_secret(key: str, value: Any) -> bool:
    """A value that has a secret anywhere inside it is one as a whole."""
    return _names_a_secret(key) or holds_credential(value) or _has_secret_field(value)


def _has_secret_field(value: Any) -> bool:
    if type(value) is dict:
        return any(map(_names_a_secret, value)) or any(map(_has_secret_field, value.values()))
    return type(value) is list and any(map(_has_secret_field, value))


def without_secrets(value: Any, mask: str | None = None) -> Any:
    """Leaves out, or masks, the secrets anywhere in a plain value or an event's document.

    Gives back the same object if it has none.
    """
    if type(value) is list:
        items = [mask if _is_credential(item) else without_secrets(item, mask) for item in value]
        return value if all(map(operator.is_, items, value)) else items
    if type(value) is not dict:
        return value
    kept = {}
    for key, item in value.items():
        if not _must_hide(key, item) and not (key == "response" and _answers_auth_call(value)):
            kept[key] = without_secrets(item, mask)
        elif mask:
            kept[key] = mask
    is_whole = len(kept) == len(value) and all(map(operator.is_, kept.values(), value.values()))
    return value if is_whole else kept


def _must_hide(key: str, value: Any) -> bool:
    if key == "state_delta":  # whatever keys it has, it is not itself a credential
        return False
    return (
        _names_a_secret(key) or _is_credential(value) or bool(value and key in _CREDENTIAL_FIELDS)
    )


def _names_a_secret(key: str) -> bool:
    return key.startswith(_PREFIXES) or is_token_cache(key)


def is_token_cache(key: str) -> bool:
    return key.endswith(_adk.TOKEN_CACHE_SUFFIXES)


def _is_credential(value: Any) -> bool:
    return type(value) is dict and (
        value.get("authType") in _AUTH_TYPES or value.get("auth_type") in _AUTH_TYPES
    )


def is_whole_credential(value: Any) -> bool:
    """As ADK stores one. A value that only holds or resembles one is the app's own."""
    return _is_credential(value) and not _PARTS_OF_A_CREDENTIAL.isdisjoint(value)


def _answers_auth_call(fields: dict[str, Any]) -> bool:
    return fields.get("name") == _adk.CREDENTIAL_CALL and "response" in fields


def holds_credential(value: Any) -> bool:
    """A credential can be under any key, so like ADK's routes we go by its shape."""
    if type(value) is list:
        return any(map(holds_credential, value))
    if type(value) is not dict:
        return False
    return (
        _is_credential(value)
        or _answers_auth_call(value)
        or any(value.get(field) for field in _CREDENTIAL_FIELDS.intersection(value))
        or any(map(holds_credential, value.values()))
    )
