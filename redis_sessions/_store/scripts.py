"""Loads the Lua scripts and joins each to the modules that it requires."""

import functools
import hashlib
import re
from dataclasses import dataclass
from pathlib import Path

_REQUIRE = re.compile(r"\brequire[ (]'(\w+)'")

# Redis has no `require`, and keeps nothing between two runs of a script: each run pays for setting
# up the modules that it uses. So one that is required inside a branch is set up only there.
_PRELUDE = """local modules = {{
{modules}}}
local function require(name)
  if type(modules[name]) == 'function' then modules[name] = modules[name](require) end
  return modules[name]
end
"""

_PACKAGE = Path(__file__).parent.parent
# A wheel has the scripts inside the package. A checkout has them beside it, and is read in place.
_LUA = _PACKAGE / "lua" if (_PACKAGE / "lua").is_dir() else _PACKAGE.parent / "lua"


@dataclass(frozen=True, slots=True)
class Script:
    source: bytes
    sha: str
    writes: bool


def _gather(source: str, modules: dict[str, str]) -> dict[str, str]:
    """Adds to `modules` all that `source` may come to require."""
    for name in _REQUIRE.findall(source):
        if name not in modules:
            modules[name] = (_LUA / "lib" / f"{name}.lua").read_text("utf-8")
            _gather(modules[name], modules)
    return modules


@functools.cache
def load(name: str, *, with_shebang: bool) -> Script:
    shebang, body = (_LUA / f"{name}.lua").read_text("utf-8").split("\n", 1)
    modules = "".join(
        f"{module} = function(require)\n{source}end,\n"
        for module, source in _gather(body, {}).items()
    )
    text = (f"{shebang}\n" if with_shebang else "") + _PRELUDE.format(modules=modules) + body
    sha = hashlib.sha1(text.encode(), usedforsecurity=False).hexdigest()
    return Script(text.encode(), sha, writes="no-writes" not in shebang)
