"""Recognises the state that must not be shown in a notification or printed."""

import operator
from typing import Any

from google.adk.auth.auth_credential import AuthCredentialTypes

MASK = "********"

_PREFIXES = ("secret:", "user:secret:", "app:secret:")
# Where ADK's Google Cloud tools and its OpenAPI tool keep their tokens.
_SUFFIXES = ("_token_cache", "_existing_exchanged_credential")

_AUTH_TYPES = tuple(
    spelling
    for each in AuthCredentialTypes
    for spelling in (each.value, each.name, each.name.lower())
)
_AUTH_CALL = "adk_request_credential"
_CREDENTIAL_FIELDS = frozenset(
    {
        *("rawAuthCredential", "exchangedAuthCredential", "requestedAuthConfigs"),
        *("raw_auth_credential", "exchanged_auth_credential", "requested_auth_configs"),
    }
)


def is_secret(key: str, value: Any) -> bool:
    return _names_a_secret(key) or holds_credential(value)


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
    return key.endswith(_SUFFIXES)


def _is_credential(value: Any) -> bool:
    return type(value) is dict and (
        value.get("authType") in _AUTH_TYPES or value.get("auth_type") in _AUTH_TYPES
    )


def _answers_auth_call(fields: dict[str, Any]) -> bool:
    return fields.get("name") == _AUTH_CALL and "response" in fields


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
