"""Assembles each Lua script from `lua/prelude.lua`, the libraries that it uses, and its own body.

Redis's Lua has no `require`. A file lists the files of `lua/lib/` that it needs in a "-- uses:" comment, and
they are concatenated in dependency order.
"""

import functools
import hashlib
import re
from importlib import resources
from typing import NamedTuple

from synapse_workers.ledger.messages import get_message_template

# Stored in each run's header. Runs in an earlier format are read as they are, and later ones are not touched.
STORAGE_FORMAT = 3


class LuaScript(NamedTuple):
    """A script's complete source for EVAL, and its SHA-1 digest for EVALSHA."""

    source: str
    sha1: str


@functools.cache
def load_script(name: str) -> LuaScript:
    """Assemble `lua/NAME.lua` for the script `name`, followed by a flush of its planned writes."""
    body = _read_lua_file(name)
    # Each placeholder of the template becomes a concatenation with the Lua parameter of the same name.
    message = re.sub(r"<(\w+)>", r"]==] .. \1 .. [==[", get_message_template())
    source = "\n".join(
        [
            f"local STORAGE_FORMAT = {STORAGE_FORMAT}",
            f"local function build_celery_message(task, queue, id) return [==[{message}]==] end",
            _read_lua_file("prelude"),
            *dict.fromkeys(_collect_libraries(body)),
            f"local reply = (function()\n{body}\nend)()\nflush_writes()\nreturn reply",
        ]
    )
    return LuaScript(source, hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest())


def _collect_libraries(source: str) -> list[str]:
    """Return the source of each library that `source` needs, after its dependencies and with repeats."""
    names = " ".join(re.findall(r"^-- uses: (.+)", source, re.MULTILINE)).split()
    libraries = (_read_lua_file(f"lib/{name}") for name in names)
    return [text for library in libraries for text in (*_collect_libraries(library), library)]


def _read_lua_file(name: str) -> str:
    return resources.files(__package__).joinpath(*f"lua/{name}.lua".split("/")).read_text("utf-8")
