"""An OpenID Connect issuer on loopback, which can also be an OAuth provider for tools."""

import functools
import http.server
import itertools
import json
import threading
import time
from urllib.parse import parse_qsl

import jwt
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from support.servers import HOST

AUDIENCE = "our-app"


@functools.cache
def private_key(name):
    if name.startswith("ec"):
        return ec.generate_private_key(ec.SECP256R1())
    return rsa.generate_private_key(65537, 2048)


def algorithm_of(name):
    return "ES256" if name.startswith("ec") else "RS256"


def public_jwk(name):
    algorithm = jwt.get_algorithm_by_name(algorithm_of(name))
    return algorithm.to_jwk(private_key(name).public_key(), as_dict=True) | {"kid": name}


class Issuer(http.server.ThreadingHTTPServer):
    """Each refresh token works once, and a second use of one revokes the consent."""

    def __init__(self):
        super().__init__((HOST, 0), _Handler)
        self.url = f"http://{HOST}:{self.server_port}"
        self.discovery = {"issuer": self.url, "jwks_uri": f"{self.url}/keys"}
        self.keys = [public_jwk("first")]
        self.requests, self.grants = [], []
        self.is_down = False
        self.may_answer = threading.Event()
        self.may_answer.set()
        self.access_seconds = 3600
        self._refresh_token, self._numbers = None, itertools.count(1)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.may_answer.set()
        self.shutdown()
        self.server_close()

    def token(self, user, key="first", *, kid=None, seconds=3600, **claims):
        """A claim that is None is left out."""
        now = time.time()
        usual = {"iss": self.url, "aud": AUDIENCE, "sub": user, "iat": now, "exp": now + seconds}
        given = {name: value for name, value in (usual | claims).items() if value is not None}
        return jwt.encode(given, private_key(key), algorithm_of(key), {"kid": kid or key})

    def grant(self, form):
        self.grants.append(form["grant_type"])
        is_good = form.get("code") == "consent-code" or (
            form.get("refresh_token", "") == self._refresh_token
        )
        number = next(self._numbers)
        self._refresh_token = f"refresh-{number}" if is_good else None
        if not is_good:
            return 400, {"error": "invalid_grant"}
        tokens = {"access_token": f"access-{number}", "refresh_token": self._refresh_token}
        return 200, tokens | {"token_type": "Bearer", "expires_in": self.access_seconds}

    def handle_error(self, *_):
        """A client may have given up."""


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        issuer = self.server
        self._answer(
            lambda: (200, {"keys": issuer.keys} if self.path == "/keys" else issuer.discovery)
        )

    def do_POST(self):
        form = dict(parse_qsl(self.rfile.read(int(self.headers["content-length"])).decode()))
        self.server.last_login = self.headers["authorization"]
        self._answer(lambda: self.server.grant(form))

    def _answer(self, reply):
        self.server.requests.append(self.path)
        self.server.may_answer.wait()
        status, body = (500, {}) if self.server.is_down else reply()
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass
