"""Which consumer is offered which of a server's tools, under what name, or why it is not."""

from bisect import bisect_left
from collections import defaultdict
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from crux_local.catalog.availability import ToolState
from crux_local.catalog.definitions import ListingEntry
from crux_local.catalog.discoveries import ResolvedDiscovery
from crux_local.runs.diagnosis import Diagnosis
from crux_local.units import to_datetime
from crux_local.views.declarations import Consumer, ServerUse
from crux_local.views.history import read_history
from crux_local.views.reader import Reader
from crux_local.views.server_state import is_present, read_server_state
from crux_local.views.words import sentence

_NAMED_RULES = 5
_STALE_REASONS = {
    "failed": "The latest connect or discovery failed, so it may or may not still be there.",
    "incomplete": "The latest listing broke off, so it may or may not still be there.",
    "unseen": "The server has since reported a list whose tools were not sent, and it has not been called since.",
    "unselected": "No app selects it any more. The server may have renamed it, or the app now filters it out. "
    "`crux discover` shows the whole list.",
}


class ToolOffer(Struct, gc=False):
    """What one consumer makes of one tool."""

    # Where no consumer is known by name, None stands for whatever listed the server last.
    consumer: Consumer | None
    # A `withheld` tool is selected but has a problem. `unknown` is for rules that are known only when the code runs.
    state: Literal["offered", "withheld", "hidden", "unknown"]
    # What the model calls the tool.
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
    discoveries: list[ResolvedDiscovery]

    @property
    def is_in_use(self) -> bool:
        """A config that only `crux discover` and `crux check` read offers nothing to any model."""
        if self.consumer is None:
            return False
        return self.consumer.kind != "config" or any(each.outcome.by_gateway for each in self.discoveries)


def find_selections(reader: Reader, server: str) -> list[ConsumerSelection]:
    """There is always at least one selection, and the config's comes first."""
    return reader.cache_for_server(server, "selections", lambda: _collect_selections(reader, server))


def find_consumers(reader: Reader, server: str) -> list[Consumer]:
    """The consumers that offer some of the server's tools to a model."""
    selections = find_selections(reader, server)
    return list(dict.fromkeys(each.consumer for each in selections if each.consumer and each.is_in_use))


def find_offers(reader: Reader, server: str) -> dict[str, list[ToolOffer]]:
    """For each tool by its remote name, an offer for each of `find_selections`, in that order."""
    offers = _offers_before_collisions(reader, server)
    withheld = {}
    for remote, problem in find_collisions(reader, server).items():
        config_offer, *other_offers = offers[remote]
        withheld[remote] = [replace(config_offer, state="withheld", problem=problem), *other_offers]
    return offers | withheld if withheld else offers


def find_consumer_ids(reader: Reader, server: str, offers: list[ToolOffer]) -> list[str]:
    """Given the offers of one tool, returns the ids of the consumers that would offer it to a model."""
    pairs = zip(find_selections(reader, server), offers, strict=True)
    consumers = [offer.consumer for selection, offer in pairs if selection.is_in_use and offer.is_selected]
    return list(dict.fromkeys(consumer.id for consumer in consumers if consumer))


def find_collisions(reader: Reader, server: str) -> dict[str, Diagnosis]:
    """The tools, by remote name, that the config exposes under the same name as a tool of another server.

    A collision marks both servers, whichever was discovered last.
    """
    configured = reader.declared.configured.get(server)
    if configured is None or configured.source.selection.is_another_clients:
        return {}
    # This is slow to import, but reading the config has already loaded it.
    from crux_local.runtime.selection import diagnose_collision

    # These depend on every server, so they are kept under no one server's id.
    shared_names = reader.cache_for_server(
        "", "shared names", lambda: _find_shared_names(reader), basis=reader.revisions
    )
    own_names = _names_in_config(reader, server)
    collisions = {}
    for name in sorted(own_names.keys() & shared_names.keys()):
        other_server = next(other for other in shared_names[name] if other != server)
        collisions[own_names[name]] = diagnose_collision(server, other_server, name)
    return collisions


def is_collision_between_servers(server: str, problem: Diagnosis) -> bool:
    """Whether two servers claim the name. A server that lists one name twice has the same cause."""
    # A diagnosis that format 1 stored has no `other_server`, but its summary always began with the two ids.
    names_another = "other_server" in problem.evidence or problem.summary.startswith(f"{server} and ")
    return problem.cause == "name_collision" and names_another


def usual_name(offers: list[ToolOffer]) -> str:
    """The one name by which pages call a tool. It does not depend on which consumer ran last."""
    return next((offer.name for offer in offers if offer.is_selected), offers[0].name)


def rule_hiding_from_all(offers: list[ToolOffer]) -> str | None:
    """If every consumer hides the tool, returns the first one's rule."""
    return offers[0].hidden_by if all(offer.state == "hidden" for offer in offers) else None


def explain_missing_tool(tool: ToolState, offers: list[ToolOffer]) -> str | None:
    """Says why no model is offered the tool, or may not be. A tool that only some consumers hide is not missing."""
    if tool.availability == "expected":
        return "An allowlist names it, but no discovery has returned it. Check its spelling against the remote names."
    if tool.removed_in:
        when = f"on {to_datetime(tool.removed_in.at):%Y-%m-%d at %H:%M} UTC"
        if tool.removed_in.tool_count is None:
            return f"Gone from the app's selection {when}: the server removed it, or the app now filters it out."
        return f"The server stopped listing it {when}."
    if rule_hiding_from_all(offers):
        rules = [f"{offer.consumer.id if offer.consumer else 'the model'}: {offer.hidden_by}" for offer in offers]
        if len(rules) > _NAMED_RULES:
            rules[_NAMED_RULES:] = [f"{len(rules) - _NAMED_RULES:,} more"]
        return f"The server lists it, but a rule hides it from {'; and from '.join(rules)}."
    for offer in offers:
        if offer.problem:
            return f"{sentence(offer.problem.summary)} {offer.problem.fix}"
    return _STALE_REASONS[tool.stale_reason] if tool.stale_reason else None


def _collect_selections(reader: Reader, server: str) -> list[ConsumerSelection]:
    by_prompt: dict[str, list[ResolvedDiscovery]] = defaultdict(list)
    by_editor: dict[str, list[ResolvedDiscovery]] = defaultdict(list)
    without_prompt: list[ResolvedDiscovery] = []
    for discovery in read_history(reader, server).discoveries:
        # A discovery that failed still shows that its consumer exists.
        successes = [] if discovery.failed else [discovery]
        if discovery.outcome.prompt is None:
            without_prompt += successes
        else:
            by_prompt[discovery.outcome.prompt] += successes
        if discovery.outcome.editor:
            by_editor[discovery.outcome.editor] += successes

    selections = []
    uses = reader.declared.uses.get(server, ())
    for use in uses:
        discoveries = without_prompt if use.consumer.kind == "config" else by_prompt.get(use.consumer.id, [])
        selections.append(ConsumerSelection(use.consumer, use, discoveries))
    declared = {use.consumer.id for use in uses} | reader.declared.known_prompts
    for prompt in sorted(by_prompt.keys() - declared):
        selections.append(ConsumerSelection(Consumer(prompt), None, by_prompt[prompt]))
    for editor in sorted(by_editor):
        selections.append(ConsumerSelection(Consumer(editor, "editor"), None, by_editor[editor]))
    return selections or [ConsumerSelection(None, None, without_prompt)]


def _offers_before_collisions(reader: Reader, server: str) -> dict[str, list[ToolOffer]]:
    def compute() -> dict[str, list[ToolOffer]]:
        state = read_server_state(reader, server)
        selections = find_selections(reader, server)
        called = {(call.list_fingerprint, call.remote) for call in state.calls}
        offers = {}
        for remote, tool in state.tools.items():
            offers[remote] = [
                _apply_rules(server, selection.use, remote, _offer_from_runs(selection, tool, called))
                for selection in selections
            ]
        return offers

    return reader.cache_for_server(server, "offers", compute)


def _offer_from_runs(selection: ConsumerSelection, tool: ToolState, called: set[tuple[str, str]]) -> ToolOffer:
    """What the consumer's discoveries show. `called` has the list fingerprint and the remote name of each call."""
    consumer = selection.consumer
    if consumer is None:
        return _offer_from_entry(None, tool.listed) if tool.listed else ToolOffer(None, "offered", tool.name)
    discovery = _latest_relevant_discovery(selection, tool)
    if discovery is None:
        return ToolOffer(consumer, "unknown", tool.name)
    if discovery.listed is None:
        was_called = (discovery.outcome.fingerprint, tool.remote) in called
        return ToolOffer(consumer, "offered" if was_called else "unknown", tool.name)
    if tool.remote in discovery.listed.entries:
        return _offer_from_entry(consumer, discovery.listed.entries[tool.remote])

    # The tool was not listed to this consumer. Its rules, where it reported them, say what it will make of the tool.
    name = (discovery.listed.prefix or "") + tool.remote
    authored = discovery.outcome.connection.get("authored")
    if authored is None or authored.get("globs"):
        if discovery.names_every_tool:
            return ToolOffer(consumer, "offered", name)
        return ToolOffer(consumer, "hidden", name, hidden_by="not in its selection")
    if tool.remote in authored.get("deny", ()):
        return ToolOffer(consumer, "hidden", name, hidden_by=f'deny "{tool.remote}"')
    if tool.remote not in authored.get("allow", [tool.remote]):
        return ToolOffer(consumer, "hidden", name, hidden_by="not in allow")
    return ToolOffer(consumer, "offered", name)


def _latest_relevant_discovery(selection: ConsumerSelection, tool: ToolState) -> ResolvedDiscovery | None:
    """The consumer's latest discovery. For a tool that is gone, it is the latest from when the tool was there."""
    discoveries = selection.discoveries
    if tool.removed_in is not None:
        count_before = bisect_left(discoveries, tool.removed_in.at, key=lambda discovery: discovery.at)
        if count_before:
            return discoveries[count_before - 1]
    return discoveries[-1] if discoveries else None


def _offer_from_entry(consumer: Consumer | None, entry: ListingEntry) -> ToolOffer:
    if entry.hidden_by:
        return ToolOffer(consumer, "hidden", entry.name, hidden_by=entry.hidden_by)
    return ToolOffer(consumer, "withheld" if entry.problem else "offered", entry.name, problem=entry.problem)


def _apply_rules(server: str, use: ServerUse | None, remote: str, from_runs: ToolOffer) -> ToolOffer:
    """The consumer's rules as the files read now outrank what its runs showed."""
    if use is None or use.rules is None:
        return from_runs
    name = from_runs.name if use.prefix is None else use.prefix + remote
    rule = use.rules.hidden_by(remote)
    if rule:
        return ToolOffer(use.consumer, "hidden", name, hidden_by=rule)
    # A problem that was found under another name, or with another server, may have been put right since.
    problem = from_runs.problem
    if problem and problem.cause == "invalid_name" and from_runs.name != name:
        problem = None
    if problem and use.consumer.kind == "config" and is_collision_between_servers(server, problem):
        problem = None
    return ToolOffer(use.consumer, "withheld" if problem else "offered", name, problem=problem)


def _names_in_config(reader: Reader, server: str) -> dict[str, str]:
    """The names under which the config now exposes a configured server's tools, with the remote name of each."""

    def compute() -> dict[str, str]:
        tools = read_server_state(reader, server).tools
        return {
            config_offer.name: remote
            for remote, (config_offer, *_) in _offers_before_collisions(reader, server).items()
            if config_offer.state == "offered" and is_present(tools[remote])
        }

    return reader.cache_for_server(server, "names in config", compute)


def _find_shared_names(reader: Reader) -> dict[str, list[str]]:
    """Each name that the config exposes more than once, with the servers that have it."""
    servers_by_name: dict[str, list[str]] = defaultdict(list)
    for server in reader.declared.configured:
        for name in _names_in_config(reader, server):
            servers_by_name[name].append(server)
    return {name: servers for name, servers in servers_by_name.items() if len(servers) > 1}
