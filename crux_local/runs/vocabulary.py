"""The span attributes that our runtime adds to Crux's own. The runtime writes them, and ingest reads them."""

from collections.abc import Container
from typing import Literal, get_args

from msgspec import Struct

# Values of `crux.primitive.name`. Crux itself has only events for the last two.
CONNECT = "mcp.connect"
DISCOVER = "mcp.discover"
CALL = "tool.call"
APPROVAL = "tool.approval"
POLICY = "tool.policy"
CLEANUP = "mcp.cleanup"

# On any span, as JSON: a `Diagnosis`, and a list of them.
DIAGNOSIS = "crux.diagnosis"
WARNINGS = "crux.warnings"
# On a connect or approval span: the name of the run's root, which is sent only when the run ends.
RUN_NAME = "crux.run.name"
# On the root of a run of the tap or the gateway: an id that the runs of one session share, and the client's own name.
SESSION = "crux.session.id"
CLIENT = "crux.client.name"
# The `service.name` of what a tap records, and of what the gateway records.
TAP_SERVICE = "crux-tap"
GATEWAY_SERVICE = "crux-gateway"
# True on the root of a run of `crux call` or of a page's form.
BY_HAND = "crux.call.byHand"
# On such a root, if it repeats a call: the run and the span of that call.
REPEATS_RUN = "crux.call.repeatsRunId"
REPEATS_SPAN = "crux.call.repeatsSpanId"
# On the spans of one call and of the decisions about it: the model's id for that call.
CALL_ID = "crux.tool.call_id"
# On a request for approval: the Unix time, in seconds, after which it cannot be answered.
EXPIRES_AT = "crux.approval.expiresAt"
# The `crux.failurePhase` of a failed connect span that stands for the end of a connection which had worked.
CONNECTION_LOST_STAGE = "lost"
# The `crux.failurePhase` of a connect span that stands for signing in, and that says nothing about the server's tools.
SIGN_IN_STAGE = "sign-in"
# On the spans of the stages of signing in. The client is `dynamic`, `pre_registered` or `metadata_document`.
OAUTH_ISSUER = "crux.oauth.issuer"
OAUTH_RESOURCE = "crux.oauth.resource"
OAUTH_CLIENT = "crux.oauth.client"
OAUTH_SCOPES = "crux.oauth.scopes"
OAUTH_LIFETIME = "crux.oauth.lifetimeSeconds"
OAUTH_RENEWABLE = "crux.oauth.renewable"
# On a connect span, as JSON: an `AuthoredSettings`.
AUTHORED = "crux.mcp.authored"
# On a discover span, failed or not, as JSON: a `catalog.definitions.Listing`.
LISTING = "crux.mcp.listing"
# On a discover span: the capabilities that the client declared, as in `elicitation,roots`. It is absent for none.
CLIENT_CAPABILITIES = "crux.client.capabilities"
# On a call span: the run that holds the discovery it relied on, when that is another run.
DISCOVERY_RUN = "crux.discoveryRunId"
# On an approval span: the run that asked; and, when invalid, the names of what differed.
REQUEST_RUN = "crux.approval.requestRunId"
CHANGED = "crux.approval.changed"
# On a cleanup span: what ended the connection, such as `stdin`, `sigterm` or `sigkill`.
CLEANUP_STEP = "crux.cleanupStep"
# On any span: the kinds that the author chose to capture, as in `errors,payloads`. Only a process that
# writes to the database itself is believed; a receiver goes by its own `--capture`.
CAPTURE = "crux.capture"
# The `crux.boundary` of a policy span for a tool that was withheld when it was listed, with no call to it.
LISTING_BOUNDARY = "tool.list"
# On a policy or approval span: the reason for the decision.
REASON = "crux.reason"
# True where the author wrote that reason before any call, so that it cannot quote one.
REASON_IS_AUTHORED = "crux.reasonIsAuthored"
# Set only under capture of payloads, as JSON. Otherwise the `.shape` twins hold `privacy.shapes.shape`.
ARGUMENTS = "gen_ai.tool.call.arguments"
RESULT = "gen_ai.tool.call.result"
ARGUMENTS_SHAPE = "crux.tool.arguments.shape"
RESULT_SHAPE = "crux.tool.result.shape"
# True where those shapes name only fields. Shapes without it may name the keys of a map, which are data.
SHAPES_NAME_FIELDS = "crux.tool.shapesNameFields"
# Set only under capture of errors, beside `exception.message`.
STDERR = "crux.stderr"

# The capabilities that MCP defines for a client. Any other name is the client's own text, and is not kept.
Capability = Literal["elicitation", "experimental", "extensions", "roots", "sampling", "tasks"]
Capabilities = tuple[Capability, ...]


def capabilities_among(declared: Container[str]) -> Capabilities:
    return tuple(name for name in get_args(Capability) if name in declared)


def capabilities_attribute(declared: Container[str]) -> dict[str, str | None]:
    return {CLIENT_CAPABILITIES: ",".join(capabilities_among(declared)) or None}


class AuthoredSettings(Struct, frozen=True, omit_defaults=True):
    """What the author wrote about a server, without any value that could be a secret."""

    # `stdio`, `streamable-http`, `sse`, `fixture`, or `resolver` for a function.
    transport: str | None = None
    executable: str | None = None
    # A `keyed_digest` of the arguments.
    arguments_digest: str | None = None
    # The URL's origin and path, with its references to variables unexpanded.
    endpoint: str | None = None
    variable_names: tuple[str, ...] = ()
    header_names: tuple[str, ...] = ()
    prefix: str = ""
    allow: tuple[str, ...] | None = None
    deny: tuple[str, ...] = ()
    require_approval: tuple[str, ...] = ()
    # Whether the three rule lists are globs, as in config files, or exact names.
    globs: bool = False
    # The name of the config file that declares it, without its folder.
    config: str | None = None
