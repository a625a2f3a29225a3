"""Gives a call whose spans name no server to the one server that the Catalog knows to have its tool.

Inference only reads the Catalog, so it changes no schema, availability or drift. Its result is written to `step_kinds`,
which every list and count of calls goes by, and is worked out again whenever the Catalog's tools change.
"""

from collections import Counter
from collections.abc import Collection
from hashlib import blake2b

import msgspec
from msgspec import Struct

from crux_local.runs.spans import REPORTED, server_name
from crux_local.runs.steps import Step
from crux_local.store import discoveries, listings
from crux_local.store.database import Connection
from crux_local.store.sql import encode

_FIRST_TOOLS = 20


class CandidateServer(Struct, frozen=True):
    server: str
    remote_name: str


# These two queries skip along an index from one value to the next, so a long history does not slow them.
_LATEST_OF_EACH_OUTCOME = """
    WITH RECURSIVE seen (n) AS (
        SELECT min(outcome) FROM discoveries WHERE server = ?1 UNION ALL
        SELECT (SELECT min(outcome) FROM discoveries WHERE server = ?1 AND outcome > n) FROM seen WHERE n IS NOT NULL
    )
    SELECT n FROM seen WHERE n IS NOT NULL
    ORDER BY (SELECT max(at) FROM discoveries WHERE server = ?1 AND outcome = n), n
"""
# Gives each remote name with every name that it was called by. Most rows have the same name in both columns, and there
# can be one for each run, so `<` and `>` skip those where `!=` would read them.
_CALLED_TOOLS = """
    WITH RECURSIVE called (name) AS (
        SELECT min(remote_name) FROM called_tools WHERE server = ?1 UNION ALL
        SELECT (SELECT min(remote_name) FROM called_tools WHERE server = ?1 AND remote_name > name)
        FROM called WHERE name IS NOT NULL
    )
    SELECT json_group_array(json_array(name, tool)) FROM (
        SELECT name, name AS tool FROM called WHERE name IS NOT NULL
        UNION SELECT name, tool FROM called CROSS JOIN called_tools
            ON server = ?1 AND remote_name = name AND tool < name
        UNION SELECT name, tool FROM called CROSS JOIN called_tools
            ON server = ?1 AND remote_name = name AND tool > name
    )
"""
_SET_SERVER = """
    UPDATE step_kinds SET server = nullif(?, ''), is_self_reported = ?, remote_name = nullif(?, ''),
        is_inference_done = TRUE
    WHERE id = ?
"""


def candidates(db: Connection, name: str, among: Collection[str] | None = None) -> list[CandidateServer]:
    """The servers that a call by this name could have gone to.

    A server that no longer lists the tool counts only if no server lists it. A server that is known only by the name
    that it gives itself comes last: its spans would have named it, and it is often a configured server under that name.
    """
    query = "SELECT server, remote_name, is_removed FROM tool_names WHERE name = ? ORDER BY server"
    by_rank: dict[tuple[bool, bool], list[CandidateServer]] = {}
    for server, remote_name, is_removed in db.execute(query, (name,)):
        if among is None or server in among:
            rank = (server.startswith(REPORTED), is_removed)
            by_rank.setdefault(rank, []).append(CandidateServer(server, remote_name))
    return by_rank[min(by_rank)] if by_rank else []


def first_tools(steps: list[Step]) -> dict[int | None, list[str]]:
    """The first tools that each connection listed or called. Later requests are matched to it less surely."""
    tools: dict[int | None, list[str]] = {}
    for step in steps:
        if step.connection is not None and not tools.get(step.connection):
            tools[step.connection] = [step.infer_by] if step.infer_by else list(step.names[:_FIRST_TOOLS])
    return tools


def server_of_tools(db: Connection, names: list[str]) -> str | None:
    """The server of a connection: the one that has the most of these tools, and more than half of them.

    A server that the Catalog has never seen often shares a name or two, such as `search`, with one that it has.
    """
    counts = Counter(candidate.server for name in names for candidate in candidates(db, name))
    most = max(counts.values(), default=0)
    servers = [server for server, count in counts.items() if count == most]
    return servers[0] if len(servers) == 1 and most > len(names) / 2 else None


def infer_servers(db: Connection) -> None:
    """Must be called after any change to the steps or the Catalog. It costs next to nothing if there was none."""
    select = "SELECT id, called_as, servers_of_run, tools_of_connection FROM step_kinds WHERE called_as IS NOT NULL"
    if db.execute(f"{select} LIMIT 1").fetchone() is None:
        return
    have_names_changed = _update_tool_names(db)
    kinds = db.execute(select if have_names_changed else f"{select} AND is_inference_done = FALSE").fetchall()
    for kind, called_as, servers_of_run, tools_of_connection in kinds:
        server, remote_name = "", called_as
        if tools_of_connection:
            server = server_of_tools(db, msgspec.json.decode(tools_of_connection)) or ""
        else:
            found = candidates(db, called_as, among=msgspec.json.decode(servers_of_run) if servers_of_run else None)
            if len(found) == 1:
                server, remote_name = found[0].server, found[0].remote_name
        db.execute(_SET_SERVER, (server_name(server), server.startswith(REPORTED), remote_name, kind))


def _update_tool_names(db: Connection) -> bool:
    """Brings `tool_names` up to date with the Catalog. Returns whether it changed."""
    changed_servers = """SELECT server, servers.revision, digest
                         FROM servers LEFT JOIN tool_name_sources AS known USING (server)
                         WHERE servers.revision IS NOT known.revision"""
    has_changed = False
    for server, revision, known_digest in db.execute(changed_servers).fetchall():
        outcomes = [n for (n,) in db.execute(_LATEST_OF_EACH_OUTCOME, (server,))]
        (called_tools,) = db.execute(_CALLED_TOOLS, (server,)).fetchone()
        # Nearly every new revision only repeats a discovery or a call.
        digest = blake2b(encode([outcomes, called_tools]), digest_size=16).digest()
        db.execute("INSERT OR REPLACE INTO tool_name_sources VALUES (?, ?, ?)", (server, revision, digest))
        if digest == known_digest:
            continue
        rows = _tool_name_rows(db, server, outcomes, called_tools)
        if rows != set(db.execute("SELECT * FROM tool_names WHERE server = ?", (server,))):
            db.execute("DELETE FROM tool_names WHERE server = ?", (server,))
            db.executemany("INSERT INTO tool_names VALUES (?, ?, ?, ?)", rows)
            has_changed = True
    return has_changed


def _tool_name_rows(db: Connection, server: str, outcomes: list[int], called_tools: str) -> set[tuple[object, ...]]:
    """The server's rows of `tool_names`: each name by which one of its tools may be called."""
    called = msgspec.json.decode(called_tools, type=list[tuple[str, str]])
    exposed_names = {name: remote for remote, name in called}
    is_removed = dict.fromkeys(exposed_names.values(), False)
    # Frameworks add these when they are asked for a prefix.
    prefixes = [form.format(server_name(server)) for form in ("{}_", "mcp_{}__", "mcp__{}__")]
    for n in outcomes:
        outcome = discoveries.outcome(db, n)
        prefixes.append(outcome.connection.get("authored", {}).get("prefix", ""))
        if outcome.listing is None:
            continue
        listing = listings.read_entries(db, outcome.listing.id)
        if listing.scope == "whole" and listing.complete:
            is_removed = dict.fromkeys(is_removed, True)
        for entry in listing.entries:
            exposed_names[entry.name] = entry.remote
            is_removed[entry.remote] = False

    # Where a name could mean two tools, a remote name wins over an exposed one, and that over a guess by a prefix.
    remote_names = {prefix + remote: remote for prefix in dict.fromkeys(prefixes) for remote in is_removed}
    remote_names |= exposed_names
    remote_names |= {remote: remote for remote in is_removed}
    return {(server, name, remote, is_removed[remote]) for name, remote in remote_names.items()}
