"""Declares the login in the OpenAPI schema."""

from typing import Any

from fastapi import FastAPI
from fastapi.routing import APIRoute

from .access import Access, access_to

_NAME = "login"
_DETAIL = {"type": "object", "properties": {"detail": {"type": "string"}}, "required": ["detail"]}
_REFUSALS = {
    "401": "There is no token, or it is not valid",
    "403": "Only an operator may do this",
    "429": "The user, the session or the replica has too much under way",
}


def declare_login(app: FastAPI, header: str) -> None:
    content = {"application/json": {"schema": _DETAIL}}
    refusals = {code: {"description": why, "content": content} for code, why in _REFUSALS.items()}
    for route in app.routes:
        if isinstance(route, APIRoute) and access_to(route) is not Access.OPEN:
            route.openapi_extra = {"security": [{_NAME: []}], "responses": refusals}
    scheme = {"type": "apiKey", "in": "header", "name": header}
    if header == "authorization":
        scheme = {"type": "http", "scheme": "bearer"}
    generate = app.openapi

    def openapi() -> dict[str, Any]:
        schema = generate()
        schema["components"].setdefault("securitySchemes", {})[_NAME] = scheme
        return schema

    app.openapi = openapi  # type: ignore[method-assign]
