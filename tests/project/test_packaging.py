import contextlib
import os
import shutil
import subprocess
import sys

import httpx
import pytest
from support.agents import run_request
from support.helpers import REPOSITORY, eventually
from support.servers import HOST, free_port

PROGRAM = """
import asyncio, pathlib, redis_sessions
service = redis_sessions.RedisSessionService("embedded://")
session = asyncio.run(service.create_session(app_name="a", user_id="u", state={"k": "stored"}))
print(session.state["k"], pathlib.Path(redis_sessions.__file__).parent)
"""
# What only our extras bring. With None for a module, importing it fails.
WITHOUT_EXTRAS = """
import sys
extras = "a2a ag_ui ag_ui_adk fakeredis greenlet jwt prometheus_client psycopg sqlalchemy"
sys.modules.update(dict.fromkeys(extras.split()))
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def checkout(tmp_path):
    folder = tmp_path / "checkout"
    for name in ("lua", "redis_sessions"):
        shutil.copytree(REPOSITORY / name, folder / name, ignore=shutil.ignore_patterns("*.pyc"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(REPOSITORY / name, folder)
    return folder


def install(target, *what):
    pip = (sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation")
    run(*pip, "--target", target, *what)


def run_installed(target):
    # As a site folder, so that an editable install's path file is read; and ahead of our own.
    prelude = (
        "import site, sys; n = len(sys.path); site.addsitedir('.'); sys.path[:0] = sys.path[n:]"
    )
    return run(sys.executable, "-c", prelude + PROGRAM, cwd=target).split()


async def serve_two_turns(target, folder, url):
    """With the installed command, in a new interpreter that lacks the extras."""
    (target / "sitecustomize.py").write_text(WITHOUT_EXTRAS)
    shutil.copytree(REPOSITORY / "examples/cafe", folder / "agents/cafe")
    port = free_port()
    command = [target / "bin/redis-sessions", "serve", "agents", "--url", url]
    environment = {"PYTHONPATH": str(target), "PORT": str(port)}
    with subprocess.Popen(command, cwd=folder, env=environment) as process:
        try:
            async with httpx.AsyncClient(
                base_url=f"http://{HOST}:{port}", timeout=60, trust_env=False
            ) as http:

                async def is_ready():
                    assert process.poll() is None
                    with contextlib.suppress(httpx.TransportError):
                        return (await http.get("/ready")).is_success

                await eventually(is_ready, 90)
                await http.post("/apps/cafe/users/ada/sessions", json={"sessionId": "s1"})
                await http.post("/run", json=run_request("An espresso, please"))
                streamed = run_request("An espresso, please", streaming=True)
                assert '"partial":true' in (await http.post("/run_sse", json=streamed)).text
                return (await http.get("/apps/cafe/users/ada/sessions/s1")).json()["state"]
        finally:
            process.kill()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
async def test_an_installed_package_runs_outside_the_checkout(server, checkout, tmp_path, kind):
    if kind == "git":
        identity = {
            f"GIT_{who}_{what}": "test"
            for who in ("AUTHOR", "COMMITTER")
            for what in ("NAME", "EMAIL")
        }
        for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "all"]):
            run("git", *command, cwd=checkout, env=os.environ | identity)
        source = f"git+{checkout.as_uri()}"
    else:
        run(sys.executable, "-m", "build", "--no-isolation", f"--{kind}", cwd=checkout)
        (source,) = (checkout / "dist").iterdir()
    package = tmp_path / "site/redis_sessions"
    install(package.parent, source)
    shutil.rmtree(checkout)

    assert run_installed(package.parent) == ["stored", str(package)]
    if kind != "sdist":  # which pip makes into the same wheel
        state = await serve_two_turns(package.parent, tmp_path, server.url)
        assert state["current_order"] == ["espresso", "espresso"]
    assert (package / "py.typed").exists()
    scripts = {path.relative_to(REPOSITORY) for path in REPOSITORY.glob("lua/**/*.lua")}
    assert {path.relative_to(package) for path in package.glob("lua/**/*.lua")} == scripts


@pytest.mark.slow
def test_an_editable_install_runs_the_scripts_as_they_are_now(checkout, tmp_path):
    install(tmp_path / "site", "--editable", checkout)
    assert run_installed(tmp_path / "site") == ["stored", str(checkout / "redis_sessions")]
    (checkout / "lua/sessions/create.lua").write_text("#!lua\nreturn { 'exists' }\n")
    with pytest.raises(AssertionError, match="AlreadyExistsError"):
        run_installed(tmp_path / "site")
