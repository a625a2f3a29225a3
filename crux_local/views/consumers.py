"""Which consumer is offered which of a server's tools, under what name, or which rule hides it."""

from bisect import bisect_left
from collections import defaultdict
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from crux_local.catalog.availability import ToolState
from crux_local.catalog.definitions import ListingEntry
from crux_local.catalog.discoveries import ResolvedDiscovery
from crux_local.runs.diagnosis import Diagnosis
from crux_local.views.declarations import Consumer, ServerUse
from crux_local.views.history import read_history
from crux_local.views.reader import Reader
from crux_local.views.server_state import read_server_state

NOT_SELECTED = "not in its selection"


class ToolOffer(Struct, gc=False):
    """What one consumer makes of one tool."""

    # None stands for whatever listed the server last, where no consumer is known by name.
    consumer: Consumer | None
    # `withheld` is selected, and unusable. `unknown` is for rules that are known only when the code runs.
    state: Literal["offered", "withheld", "hidden", "unknown"]
    # What the model calls it.
    name: str
    hidden_by: str | None = None
    problem: Diagnosis | None = None

    @property
    def is_selected(self) -> bool:
        return self.state in ("offered", "withheld")


class ConsumerSelection(Struct):
    """A consumer, with all that is known of its selection."""

    consumer: Consumer | None
    # Its rules as the files read now. They outrank what its runs showed.
    use: ServerUse | None
    # Its own successful discoveries, oldest first.
    observations: list[ResolvedDiscovery]

    @property
    def is_in_use(self) -> bool:
        """A config that only `crux discover` and `crux check` read offers nothing to any model."""
        if self.consumer is None:
            return False
        return self.consumer.kind != "config" or any(each.outcome.by_gateway for each in self.observations)


def _selectors(reader: Reader, server: str) -> list[ConsumerSelection]:
    by_prompt: dict[str | None, list[ResolvedDiscovery]] = defaultdict(list)
    for observation in read_history(reader, server).discoveries:
        by_prompt[observation.outcome.prompt] += [] if observation.failed else [observation]
    unnamed = by_prompt.pop(None, [])

    uses = reader.authorship.uses.get(server, ())
    found = [
        ConsumerSelection(
            use.consumer, use, unnamed if use.consumer.kind == "config" else by_prompt.get(use.consumer.id, [])
        )
        for use in uses
    ]
    declared = {use.consumer.id for use in uses} | reader.authorship.known_prompts
    found += [
        ConsumerSelection(Consumer(id), None, by_prompt[id]) for id in sorted(map(str, by_prompt.keys() - declared))
    ]
    return found or [ConsumerSelection(None, None, unnamed)]


def find_selections(reader: Reader, server: str) -> list[ConsumerSelection]:
    """The config first. There is always at least one."""
    return reader.remembered(server, "selectors", lambda: _selectors(reader, server))


def find_consumers(reader: Reader, server: str) -> list[Consumer]:
    """Those that offer some of the server's tools to a model."""
    selectors = find_selections(reader, server)
    return list(dict.fromkeys(each.consumer for each in selectors if each.consumer and each.is_in_use))


def _last_word(selector: ConsumerSelection, tool: ToolState) -> ResolvedDiscovery | None:
    """The consumer's latest discovery; or for a tool that is gone, its latest from when the tool was there."""
    observations = selector.observations
    if tool.removed_in is not None:
        count = bisect_left(observations, tool.removed_in.at, key=lambda each: each.at)
        observations = observations[:count] or observations
    return observations[-1] if observations else None


def _as_observed(selector: ConsumerSelection, tool: ToolState, called_from: set[tuple[str, str]]) -> ToolOffer:
    consumer = selector.consumer
    if consumer is None:
        return _from_entry(None, tool.listed) if tool.listed else ToolOffer(None, "offered", tool.name)
    observation = _last_word(selector, tool)
    if observation is None:
        return ToolOffer(consumer, "unknown", tool.name)
    if observation.listed is None:
        was_called = (observation.outcome.fingerprint, tool.remote) in called_from
        return ToolOffer(consumer, "offered" if was_called else "unknown", tool.name)
    if tool.remote in observation.listed.entries:
        return _from_entry(consumer, observation.listed.entries[tool.remote])

    # The tool was not listed to it. Its rules, where it reported them, say what it will make of the tool.
    name = (observation.listed.prefix or "") + tool.remote
    authored = observation.outcome.connection.get("authored")
    if authored is None or authored.get("globs"):
        if observation.names_every_tool:
            return ToolOffer(consumer, "offered", name)
        return ToolOffer(consumer, "hidden", name, hidden_by=NOT_SELECTED)
    if tool.remote in authored.get("deny", ()):
        return ToolOffer(consumer, "hidden", name, hidden_by=f'deny "{tool.remote}"')
    if tool.remote not in authored.get("allow", [tool.remote]):
        return ToolOffer(consumer, "hidden", name, hidden_by="not in allow")
    return ToolOffer(consumer, "offered", name)


def _from_entry(consumer: Consumer | None, entry: ListingEntry) -> ToolOffer:
    if entry.hidden_by:
        return ToolOffer(consumer, "hidden", entry.name, hidden_by=entry.hidden_by)
    return ToolOffer(consumer, "withheld" if entry.problem else "offered", entry.name, problem=entry.problem)


def _offer(server: str, selector: ConsumerSelection, tool: ToolState, called_from: set[tuple[str, str]]) -> ToolOffer:
    use = selector.use
    observed = _as_observed(selector, tool, called_from)
    if use is None or use.rules is None:
        return observed
    name = observed.name if use.prefix is None else use.prefix + tool.remote
    if rule := use.rules.hidden_by(tool.remote):
        return ToolOffer(use.consumer, "hidden", name, hidden_by=rule)
    # A problem that was found under another name, or with another server, may have been put right since.
    problem = observed.problem
    if problem and problem.cause == "invalid_name" and observed.name != name:
        problem = None
    if problem and use.consumer.kind == "config" and is_collision_between_servers(server, problem):
        problem = None
    return ToolOffer(use.consumer, "withheld" if problem else "offered", name, problem=problem)


def is_collision_between_servers(server: str, problem: Diagnosis) -> bool:
    """Whether two servers claim the name. A server that lists one name twice has the same cause."""
    # Format 1 has no evidence here, and always began with the two ids.
    names_another = "other_server" in problem.evidence or problem.summary.startswith(f"{server} and ")
    return problem.cause == "name_collision" and names_another


def _own_offers(reader: Reader, server: str) -> dict[str, list[ToolOffer]]:
    def work_out() -> dict[str, list[ToolOffer]]:
        state, selectors = read_server_state(reader, server), find_selections(reader, server)
        called_from = {(call.list_fingerprint, call.remote) for call in state.calls}
        return {
            remote: [_offer(server, selector, tool, called_from) for selector in selectors]
            for remote, tool in state.tools.items()
        }

    return reader.remembered(server, "offers", work_out)


def names_in_config(reader: Reader, server: str) -> dict[str, str]:
    """The names under which the config now exposes a configured server's tools, with the remote name of each."""

    def work_out() -> dict[str, str]:
        tools = read_server_state(reader, server).tools
        return {
            offers[0].name: remote
            for remote, offers in _own_offers(reader, server).items()
            if offers[0].state == "offered" and tools[remote].availability in ("active", "stale")
        }

    return reader.remembered(server, "names in config", work_out)


def _claims(reader: Reader) -> dict[str, list[str]]:
    """Each name that the config exposes more than once, with the servers that have it."""
    claims: dict[str, list[str]] = defaultdict(list)
    for server in reader.authorship.configured:
        for name in names_in_config(reader, server):
            claims[name].append(server)
    return {name: servers for name, servers in claims.items() if len(servers) > 1}


def find_collisions(reader: Reader, server: str) -> dict[str, Diagnosis]:
    """By remote name. A clash is within one consumer, and marks both servers whichever was discovered last."""
    configured = reader.authorship.configured.get(server)
    if configured is None or configured.source.selection.names_by_server:
        return {}
    # A config has been read, so the runtime is already loaded.
    from crux_local.runtime.selection import diagnose_collision

    claims = reader.remembered("", "claims", lambda: _claims(reader), basis=reader.revisions)
    own = names_in_config(reader, server)
    return {
        own[name]: diagnose_collision(server, next(rival for rival in claims[name] if rival != server), name)
        for name in sorted(own.keys() & claims.keys())
    }


def find_offers(reader: Reader, server: str) -> dict[str, list[ToolOffer]]:
    """By remote name, in the order of `find_selections`."""
    offers = _own_offers(reader, server)
    clashing = {}
    for remote, problem in find_collisions(reader, server).items():
        of_config, *of_others = offers[remote]
        clashing[remote] = [replace(of_config, state="withheld", problem=problem), *of_others]
    return offers | clashing if clashing else offers


def find_consumer_ids(reader: Reader, server: str, offers: list[ToolOffer]) -> list[str]:
    """The ids of the consumers that would offer the tool to a model."""
    pairs = zip(find_selections(reader, server), offers, strict=True)
    users = [offer.consumer for selector, offer in pairs if selector.is_in_use and offer.is_selected]
    return list(dict.fromkeys(consumer.id for consumer in users if consumer))


def usual_name(offers: list[ToolOffer]) -> str:
    """The one name by which pages call a tool. It does not depend on which consumer ran last."""
    return next((offer.name for offer in offers if offer.is_selected), offers[0].name)


def rule_hiding_from_all(offers: list[ToolOffer]) -> str | None:
    """The first rule, if every consumer hides the tool."""
    return offers[0].hidden_by if all(offer.state == "hidden" for offer in offers) else None
