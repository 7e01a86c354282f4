"""Serves the cafe, and the chat page in chat/ beside it."""

import argparse
import os
import warnings
from pathlib import Path

import uvicorn
from cafe.agent import CONFLICTS
from fastapi.staticfiles import StaticFiles

from redis_sessions import RedisSessionsError, RedisSessionService
from redis_sessions.server import JwtAuth, create_app

EXAMPLES = Path(__file__).parent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", nargs="?", default="embedded://", help="a Redis URL")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--allow-origins", action="append", help="of a page on another replica")
    parser.add_argument("--auth", nargs=2, metavar=("ISSUER", "AUDIENCE"), help="ask for a token")
    options = parser.parse_args()
    try:
        service = RedisSessionService(options.url, conflicts=CONFLICTS)
        auth = options.auth and JwtAuth(issuer=options.auth[0], audience=options.auth[1])
    except (RedisSessionsError, ValueError) as error:
        parser.error(str(error))
    app = create_app(
        agents_dir=EXAMPLES,
        service=service,
        auth=auth,
        client_state=["title"],
        client_tools=["cancel_order"],
        use_local_storage=False,  # files that `adk web` left here are not this page's
        turn_lease=2,  # short, so that a takeover is soon seen
        allow_origins=options.allow_origins,
    )
    app.mount("/", StaticFiles(directory=EXAMPLES / "chat", html=True))
    uvicorn.run(app, port=options.port, access_log=False)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", r"\[EXPERIMENTAL\]")
    os.environ.setdefault("CAFE_WORD_SECONDS", "0.15")
    main()
