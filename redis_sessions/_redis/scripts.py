"""Loads a Lua script together with the modules that it requires, as Redis has no `require`."""

import functools
import hashlib
import re
from collections.abc import Collection
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

_PACKAGED = resources.files("redis_sessions") / "lua"
# A wheel has the scripts inside the package, and a checkout beside it.
_LUA = _PACKAGED if _PACKAGED.is_dir() else Path(__file__).parents[2] / "lua"

_REQUIRED = re.compile(r"\brequire[ (]'([\w/]+)'")
# Redis keeps nothing between runs, so a module is set up only once a run requires it.
_REQUIRE = """local modules, loaded = {}, {}
local function require(name)
  loaded[name] = loaded[name] or modules[name]()
  return loaded[name]
end
"""


@dataclass(frozen=True, slots=True)
class Script:
    """A script as it is sent, and what its shebang says of it."""

    name: str
    source: bytes
    sha: str
    writes: bool
    adds_data: bool
    """A server whose memory is full refuses it."""


by_sha: dict[str, Script] = {}
"""Every script loaded so far, so that a transport can tell what it carries."""


@functools.cache
def read(path: str) -> str:
    """`path` is relative to lua/."""
    return _LUA.joinpath(path).read_text("utf-8")


def _modules(path: str, without: Collection[str]) -> dict[str, str]:
    modules, wanted = {}, _REQUIRED.findall(read(path))
    for name in wanted:  # it grows as we go
        if name not in modules and name not in without:
            modules[name] = read(f"{name}.lua")
            wanted += _REQUIRED.findall(modules[name])
    return modules


def text_with_modules(path: str, without: Collection[str] = ()) -> str:
    return read(path) + "".join(_modules(path, without).values())


def load(
    path: str,
    *,
    with_shebang: bool,
    allows_oom: bool = False,
    preamble: str = "",
    without: Collection[str] = (),
) -> Script:
    """`preamble` runs first. The script and its modules see its locals, and it sees WRITES.

    `without` names modules that it will not get as far as requiring.
    """
    shebang, body = read(path).split("\n", 1)
    shebang = "#!lua flags=allow-oom" if allows_oom else shebang
    writes, adds_data = "no-writes" not in shebang, "flags=" not in shebang
    modules = _modules(path, without)
    parts = [
        f"{shebang}\n" if with_shebang else "",
        f"local WRITES = {str(writes).lower()}\n",
        preamble,
        _REQUIRE,
        *(f"modules['{name}'] = function()\n{text}end\n" for name, text in modules.items()),
        body,
    ]
    source = "".join(parts).encode()
    sha = hashlib.sha1(source, usedforsecurity=False).hexdigest()
    return by_sha.setdefault(sha, Script(Path(path).stem, source, sha, writes, adds_data))
