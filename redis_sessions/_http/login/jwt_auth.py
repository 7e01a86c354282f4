"""A login by JSON Web Tokens, which some other service issues."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from fastapi import HTTPException
from starlette.requests import HTTPConnection

from ..._common.caller import Caller
from .expiry import CLOCK_SKEW_SECONDS
from .refusals import not_logged_in


class JwtAuth:
    """Verifies each request's token against the issuer's public keys. The user is its `sub`.

    Args:
        issuer: What the token's `iss` must be.
        audience: What its `aud` must be, or hold.
        jwks_url: Where the keys are. By default, OpenID Connect discovery asks the issuer.
        header: Which header has the token.
        operators: For each claim, the value or values that make its holder an operator.
    """

    def __init__(
        self,
        *,
        issuer: str,
        audience: str,
        jwks_url: str | None = None,
        header: str = "authorization",
        operators: Mapping[str, str | bool | Iterable[str]] | None = None,
    ) -> None:
        try:
            from .signing_keys import SigningKeys, check_url
        except ImportError as error:
            raise ImportError("A login needs PyJWT: pip install 'redis-sessions[auth]'") from error
        self._issuer, self._audience = _text("issuer", issuer), _text("audience", audience)
        self.header = _text("header", header).lower()
        check_url(*(("issuer", issuer) if jwks_url is None else ("jwks_url", jwks_url)))
        self._keys = SigningKeys(issuer, jwks_url)
        self._operators = [
            (_text("An operator's claim", claim), _text("An operator's value", _as_text(value)))
            for claim, values in (operators or {}).items()
            for value in ([values] if isinstance(values, str | int) else values)
        ]

    async def __call__(self, connection: HTTPConnection) -> Caller | None:
        """None if there is no token. A bad one is refused with the reason."""
        match connection.headers.get(self.header, "").split():
            case [scheme, token] if scheme.lower() == "bearer":
                pass
            case [token] if self.header != "authorization":
                pass
            case _:
                return None
        claims = await self._verified(token)
        is_operator = any(_has(_claim(claims, name), value) for name, value in self._operators)
        try:
            user_id = _text("sub", claims["sub"])
            return Caller(user_id, is_operator=is_operator, claims=claims, token=token)
        except ValueError as error:
            raise not_logged_in(f"The token names no user: {error}") from None

    async def _verified(self, token: str) -> dict[str, Any]:
        """No reason quotes the token, as PyJWT's own might."""
        import jwt

        from .signing_keys import KeysUnavailableError

        try:
            if not (key := await self._keys.find(jwt.get_unverified_header(token).get("kid"))):
                raise jwt.InvalidSignatureError
            return jwt.decode(
                token,
                key.key,
                algorithms=[key.algorithm_name],  # the key's, whatever the token says
                issuer=self._issuer,
                audience=self._audience,
                leeway=CLOCK_SKEW_SECONDS,
                options={"require": ["exp", "sub"]},
            )
        except KeysUnavailableError:
            detail = "The token cannot be checked, as the issuer's keys could not be fetched"
            raise HTTPException(503, detail, {"Retry-After": "5"}) from None
        except jwt.ExpiredSignatureError:
            why = "has expired. Get a new one from the issuer (--auth-issuer)"
        except jwt.ImmatureSignatureError:
            why = "is not valid yet. Check the clock of the issuer (--auth-issuer)"
        except jwt.InvalidIssuerError:
            why = "is from another issuer than --auth-issuer"
        except jwt.InvalidAudienceError:
            why = "is for another audience than --auth-audience"
        except jwt.MissingRequiredClaimError as error:
            why = f"has no {error.claim}. It must be from --auth-issuer, for --auth-audience"
        except (jwt.InvalidSignatureError, jwt.InvalidAlgorithmError):
            why = "is not signed with a key of --auth-issuer or --auth-jwks-url"
        except (jwt.PyJWTError, RecursionError):
            why = "is malformed. It must be a JSON Web Token from --auth-issuer"
        raise not_logged_in(f"The token {why}")


def _text(what: str, value: object) -> str:
    if not (isinstance(value, str) and value.strip()):  # an unset variable must turn no check off
        raise ValueError(f"{what} must be text, and not empty")
    return value


def _claim(claims: Mapping[str, Any], name: str) -> Any:
    """Unless a claim has that very name, dots lead into objects, as in `realm_access.roles`."""
    if name in claims:
        return claims[name]
    outer, _, rest = name.partition(".")
    return _claim(claims[outer], rest) if isinstance(claims.get(outer), dict) else None


def _has(claim: Any, value: str) -> bool:
    if isinstance(claim, list):
        return value in map(_as_text, claim)
    words = claim.split() if isinstance(claim, str) else []
    return claim is not None and value in (_as_text(claim), *words)


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)
