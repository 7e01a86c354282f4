"""The manual's examples run, its links lead somewhere, and what it quotes matches the source.

The Python blocks of one page run in order in one namespace, and may use top-level await. Their
folder holds the cafe at ./cafe and ./agents/cafe, and DOCUMENTED_URL leads to an empty server.
A block fenced ```python title="not run" is only compiled, and one with title="signature" is
compared with the code. The quickstart, the backup drill and files with a title have tests of their
own in this folder.
"""

import ast
import asyncio
import inspect
import os
import re
import shlex
import shutil
import subprocess
import sys
import textwrap
import tomllib
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Literal
from urllib.parse import unquote, urlsplit

import pytest
from support.agents import BIN, http_server
from support.helpers import REPOSITORY, processes
from support.servers import HOST

import redis_sessions
import redis_sessions.gcp
import redis_sessions.server
from redis_sessions._cli import main
from redis_sessions._common.options import Options
from redis_sessions._redis.acl import acl_rule
from redis_sessions._redis.endpoint import SCHEMES

DOCUMENTED_URL = "redis://127.0.0.1:6379"
PAGES = [*sorted(REPOSITORY.glob("*.md")), *sorted(REPOSITORY.glob("docs/**/*.md"))]
FENCE = re.compile(r"^ *```(?P<info>[^\n]*)\n(?P<body>.*?)^ *```$", re.MULTILINE | re.DOTALL)
RUN_AS_FILES = "README.md", "quickstart.md"
ERRORS = [name for name in redis_sessions.__all__ if name.endswith("Error")]
NO_SIGNATURE = [*ERRORS, "SkipCompacted"]  # that is a model, whose other fields are ADK's

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def read(page):
    return page.read_text(encoding="utf-8")


def examples(page, url=DOCUMENTED_URL):
    """Compiles every Python block, and gives those that are meant to run."""
    text, runnable = read(page), []
    for block in FENCE.finditer(text):
        if block["info"].startswith("python"):
            # Padded, so that a traceback shows the page's own lines.
            padding = "\n" * text.count("\n", 0, block.start("body"))
            source = padding + textwrap.dedent(block["body"]).replace(DOCUMENTED_URL, url)
            code = compile(source, page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
            if block["info"] == "python":
                runnable.append(code)
    return runnable


def run_examples(page, url, folder):
    os.chdir(folder)
    sys.path.insert(0, str(folder))
    namespace = {"__name__": "__main__"}
    # No loop runs around a block without await, so it may call asyncio.run itself.
    with asyncio.Runner() as runner:
        for code in examples(page, url):
            if inspect.iscoroutine(result := eval(code, namespace)):
                runner.run(result)


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if examples(page) and page.name not in RUN_AS_FILES],
    ids=lambda page: page.name,
)
def test_the_examples_run(page, tmp_path, server):
    for folder in ("cafe", "agents/cafe"):
        shutil.copytree(REPOSITORY / "examples/cafe", tmp_path / folder)
    # In a process of its own: examples change ADK's registry, the environment and sys.path.
    with ProcessPoolExecutor(1, processes) as pool:
        pool.submit(run_examples, page, server.url.removesuffix("/0"), tmp_path).result(120)


@pytest.mark.slow
def test_the_readmes_example_prints_what_it_shows(tmp_path):
    blocks = {each["info"]: each["body"] for each in FENCE.finditer(read(REPOSITORY / "README.md"))}
    ran = subprocess.run(
        [sys.executable, "-c", blocks["python"]], cwd=tmp_path, capture_output=True, text=True
    )
    assert ran.stdout == blocks["text"], ran.stderr


@pytest.mark.slow
def test_the_testing_pages_tests_pass(tmp_path):
    testing, quickstart = (
        read(REPOSITORY / f"docs/{name}.md") for name in ("testing", "quickstart")
    )
    files = re.findall(r'```\w+ title="(.*?)"\n(.*?)```', testing, re.DOTALL)
    files += re.findall(r"```python\n# (agents/.*?)\n(.*?)```", quickstart, re.DOTALL)
    for name, source in files:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(source)
    ran = subprocess.run([BIN / "pytest"], cwd=tmp_path, capture_output=True, text=True)
    assert " 3 passed" in ran.stdout and ran.returncode == 0, ran.stdout


def test_the_acl_rule_is_the_one_that_we_test():
    assert f">PASSWORD {acl_rule('rs')}\n" in read(REPOSITORY / "docs/production.md")


def prose(page):
    return FENCE.sub("", read(page))


def anchors(page):
    """Those that GitHub gives to a page's headings."""
    found = set()
    for heading in re.findall(r"^#+ +(.+)$", prose(page), re.MULTILINE):
        slug = anchor = re.sub(r"[^\w\- ]", "", heading.strip().lower()).replace(" ", "-")
        repeats = 0
        while anchor in found:
            repeats += 1
            anchor = f"{slug}-{repeats}"
        found.add(anchor)
    return found


@each_page
def test_the_links_resolve(page):
    def resolves(link):
        target = page.parent / unquote(link.path) if link.path else page
        if not target.exists():
            return False
        return not link.fragment or target.suffix != ".md" or link.fragment in anchors(target)

    links = map(urlsplit, re.findall(r"\]\(([^)\s]+)\)", prose(page)))
    assert [link.geturl() for link in links if not link.scheme and not resolves(link)] == []


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("options.md", list(Options.model_fields)),
        ("options.md", [f"{scheme}://" for scheme in SCHEMES]),
        ("errors.md", ERRORS),
        ("command-line.md", list(main.commands)),
    ],
    ids=["options", "schemes", "errors", "commands"],
)
def test_the_page_is_complete(page, names):
    text = prose(REPOSITORY / "docs/reference" / page)
    assert [name for name in names if not re.search(rf"`{re.escape(name)}(?!_)", text)] == []


def public_callables():
    modules = redis_sessions, redis_sessions.server, redis_sessions.gcp
    exported = {name: getattr(module, name) for module in modules for name in module.__all__}
    service = redis_sessions.RedisSessionService("redis://127.0.0.1")  # never connects
    methods = {name: getattr(service, name) for name in dir(service) if not name.startswith("_")}
    return {name: each for name, each in (exported | methods).items() if name not in NO_SIGNATURE}


def shape(callable_):
    return inspect.iscoroutinefunction(callable_), inspect.signature(callable_, eval_str=True)


def test_the_api_page_gives_every_signature():
    blocks = FENCE.finditer(read(REPOSITORY / "docs/reference/api.md"))
    source = "".join(block["body"] for block in blocks if 'title="signature"' in block["info"])
    definitions = {node.name: ast.unparse(node) for node in ast.parse(source).body}
    public = public_callables()
    assert definitions.keys() == public.keys()
    for name, real in public.items():
        # The page's types mean what they mean in the module that defines the real thing.
        namespace = {"Literal": Literal, **vars(sys.modules[real.__module__])}
        exec(definitions[name], namespace)
        documented = namespace[name]
        assert shape(documented) == shape(real), name
        for method, function in vars(documented).items():
            if inspect.isfunction(function) and not method.startswith("_"):
                assert shape(function) == shape(getattr(real, method)), method


def strings_in_the_source():
    """Each with … in place of what is formatted into it."""
    for path in Path(redis_sessions.__file__).parent.rglob("*.py"):
        nodes = list(ast.walk(ast.parse(read(path))))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        for node in nodes:
            if isinstance(node, ast.JoinedStr):
                yield "".join(p.value if isinstance(p, ast.Constant) else "…" for p in node.values)
            elif isinstance(node, ast.Constant) and node not in docstrings:
                yield re.sub("%[srd]", "…", str(node.value))


def test_the_quoted_messages_are_in_the_source():
    page = read(REPOSITORY / "docs/reference/errors.md")
    rows = "".join(re.findall(r"^\| Message .*\n.*\n((?:\|.*\n)+)", page, re.MULTILINE))
    quoted = [text for row in rows.splitlines() for text in row.split("|")[1].split("`")[1::2]]
    source = "\n".join(strings_in_the_source())
    assert len(quoted) >= rows.count("\n") > 0
    assert [text for text in quoted if text not in source] == []


def gcloud_commands():
    blocks = "".join(
        each["body"] for each in FENCE.finditer(read(REPOSITORY / "docs/deploying.md"))
    )
    return re.findall(r"gcloud (.*)", blocks.replace("\\\n", ""))


def test_the_cloud_steps_enable_each_api_before_they_use_it():
    needs = {
        "network-connectivity": {"networkconnectivity", "compute"},
        "memorystore": {"memorystore", "serviceconsumermanagement"},
        "projects": {"cloudresourcemanager"},
        "iam": {"iam"},
        "secrets": {"secretmanager"},
        "run": {"run", "cloudbuild", "artifactregistry"},
        "scheduler": {"cloudscheduler"},
    }
    enabled = set()
    for command in gcloud_commands():
        if (group := command.split()[0]) == "services":
            enabled.update(re.findall(r"(\w+)\.googleapis\.com", command))
        elif group not in ("config", "auth"):
            assert needs[group] <= enabled, command


async def test_the_deployed_command_serves_the_cafe_with_gemini(server, tmp_path):
    (deploy,) = (each for each in gcloud_commands() if each.startswith("run deploy"))
    flags = dict(word.split("=", 1) for word in shlex.split(deploy) if "=" in word)
    settings = f"{flags['--set-env-vars']},{flags['--set-secrets']}".split(",")
    env = dict(each.split("=", 1) for each in settings if not each.startswith("/"))
    shutil.copytree(REPOSITORY / "examples", tmp_path / "agents")
    command = flags["--command"], *flags["--args"].replace("0.0.0.0", HOST).split(",")
    assert int(re.search(r"max_artifact_bytes=(\d+)", env["REDIS_URL"])[1]) * 4 / 3 < 30 * 2**20
    env |= {"REDIS_URL": server.url, "HOME": str(tmp_path)}
    async with http_server(*command, "--web", env=env, cwd=tmp_path) as client:
        # This describes the agent, and does not call its model.
        described = (await client.get("/dev/apps/cafe/build_graph")).raise_for_status()
    assert "gemini" in described.text and "scripted" not in described.text


def test_the_image_has_every_extra_that_the_server_can_use():
    extras = tomllib.loads(read(REPOSITORY / "pyproject.toml"))["project"]["optional-dependencies"]
    installed = re.search(r"package\[(.*)\]", read(REPOSITORY / "Dockerfile"))[1].split(",")
    for_migrating_or_testing = {"agent-engine", "sql", "postgres", "embedded", "dev"}
    assert extras.keys() - for_migrating_or_testing <= set(installed)
