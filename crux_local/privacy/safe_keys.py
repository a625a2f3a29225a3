"""The attribute keys whose text is known to be safe, and the words that are safe as the names of fields.

Text under any other key is not stored by default. In the tables, a line gives a namespace, a colon, and keys within
that namespace. `#` stands for the index in a flattened list.

Keys that identify a person or a device, or that hold what a person wrote, are left out on purpose. Among them are
`user.*`, `enduser.*`, `session.id`, `client.address`, `network.peer.address`, `host.ip`, `device.id`, `geo.*`,
`process.owner`, `file.path`, `aws.s3.key`, `mcp.resource.uri`, `messaging.kafka.message.key` and labels of any kind.
So is `host.name`, since a laptop is named after its owner.
"""

from typing import Literal

# A word has no spaces: an id, a version or an enumerated value. A label is one line that names something.
# A sentence is a line that an author wrote. A summary is treated like the name of a span.
Form = Literal["word", "label", "sentence", "summary", "route", "target", "url", "file"]

# From the registry of OpenTelemetry's semantic conventions, with the deprecated keys that SDKs still send.
_OPENTELEMETRY_WORDS = """
aspnetcore: authentication.result authentication.scheme authorization.result diagnostics.exception.result
aspnetcore: diagnostics.handler.type rate_limiting.policy rate_limiting.result routing.match_status
aws: bedrock.guardrail.id bedrock.knowledge_base.id dynamodb.index_name dynamodb.select dynamodb.table_names
aws: ecs.cluster.arn ecs.container.arn ecs.launchtype ecs.task.arn ecs.task.family ecs.task.id ecs.task.revision
aws: eks.cluster.arn kinesis.stream_name lambda.invoked_arn log.group.names request_id s3.bucket sns.topic.arn
aws: step_functions.activity.arn step_functions.state_machine.arn
az: namespace service_request_id
azure: cosmosdb.connection.mode cosmosdb.consistency.level resource_group.name resource_provider.namespace
azure: service.request.id
cassandra: consistency.level coordinator.dc coordinator.id
cicd: pipeline.action.name pipeline.result pipeline.run.id pipeline.run.state pipeline.task.run.id
cicd: pipeline.task.run.result pipeline.task.type
cloud: availability_zone platform provider region resource_id
cloudevents: event_id event_spec_version event_type
code: namespace
container: id image.id image.name image.tags name runtime runtime.name runtime.version
db: cassandra.consistency_level cassandra.table client.connection.state cosmosdb.container cosmosdb.operation_type
db: elasticsearch.cluster.name elasticsearch.node.name instance.id mongodb.collection mssql.instance_name
db: cosmosdb.connection_mode cosmosdb.consistency_level response.status_code stored_procedure.name system system.name
deployment: environment environment.name id status
dns: question.name
elasticsearch: node.name
error: type
event: name
exception: escaped type
faas: document.collection document.operation instance invocation_id invoked_name invoked_provider invoked_region
faas: name time trigger version
feature_flag: evaluation.reason key result.reason result.variant set.id variant version
file: extension
gcp: client.service cloud_run.job.execution gce.instance.name
gen_ai: agent.id agent.version conversation.id data_source.id evaluation.score.label openai.request.response_format
gen_ai: openai.request.service_tier openai.response.service_tier openai.response.system_fingerprint operation.name
gen_ai: output.type request.encoding_formats response.finish_reasons response.id token.type tool.call.id tool.type
graphql: operation.name operation.type
heroku: app.id release.commit release.creation_timestamp
host: arch image.id image.name image.version type
http: connection.state flavor host method request.method request.method_original scheme server_name
jsonrpc: protocol.version request.id
k8s: cluster.name cluster.uid container.name cronjob.name cronjob.uid daemonset.name daemonset.uid deployment.name
k8s: deployment.uid job.name job.uid namespace.name node.name node.uid pod.hostname pod.name pod.start_time pod.uid
k8s: replicaset.name replicaset.uid service.name statefulset.name statefulset.uid
log: iostream
mcp: method.name protocol.version
message: type
messaging: client.id client_id consumer.group.name destination.name destination.partition.id
messaging: destination.subscription.name destination.template kafka.consumer.group message.conversation_id message.id
messaging: operation operation.name operation.type rocketmq.message.type servicebus.disposition_status system
net: host.name peer.name protocol.name protocol.version sock.family transport
network: connection.state connection.subtype connection.type io.direction protocol.name protocol.version transport type
oci: manifest.digest
openai: api.type request.service_tier response.service_tier response.system_fingerprint
opentracing: ref_type
os: build_id type
otel: component.name component.type event.name library.name library.version scope.name scope.version status_code
peer: service
process: creation.time exit.time runtime.version
rpc: connect_rpc.error_code grpc.status_code jsonrpc.request_id jsonrpc.version message.type method method_original
rpc: response.status_code service system system.name
server: address
service: criticality instance.id version
signalr: connection.status transport
telemetry: distro.name distro.version sdk.language sdk.name sdk.version
test: case.result.status suite.run.status
tls: cipher client.server_name curve next_protocol protocol.name protocol.version
url: domain extension registered_domain scheme top_level_domain
user_agent: os.version synthetic.type version
vcs: change.id change.state provider.name ref.base.revision ref.head.revision ref.type repository.name
webengine: version
"""
_OPENTELEMETRY_LABELS = """
browser: brands platform
cicd: pipeline.name pipeline.task.name
code: function function.name
db: collection.name sql.table
deployment: name
feature_flag: provider.name provider_name
gen_ai: agent.name evaluation.name prompt.name provider.name request.model response.model system tool.name
gen_ai: workflow.name
http: user_agent
os: name version
process: runtime.description runtime.name
service: name namespace peer.name peer.namespace
test: suite.name
thread: name
user_agent: name original os.name
webengine: name
"""

# Crux's vocabulary, and what `runs/vocabulary.py` adds to it.
_CRUX_WORDS = """
crux: action approval.changed approval.expiresAt approval.requestRunId approvalId artifact.content_type
crux: artifact.encoding artifact.kind
crux: boundary capture cleanupStep connectSpanId contentType definition.kind definition.role deployment.id dialect
crux: call.repeatsRunId call.repeatsSpanId
crux: oauth.client oauth.scopes
crux: discoverSpanId discoveryRunId edge.from edge.to edge.type encoding environment errorCategory errorKind
crux: failurePhase finishReason implementation inputSchemaFingerprint late_for_span manifest.id mcpErrorState mode
crux: operationId outcome outputSchemaFingerprint parentRunId phase previousSegmentId primitive.family primitive.name
crux: project.id protocolVersion resultKind run.id run.previous_segment_id run.resume_reason run.root_primitive
crux: run.suspend_reason severity sourceKind sourceSessionId span.id tool.call_id tool.model_output.type
crux: askedBy client.capabilities session.id toolListFingerprint transport triggeredBySpanId
error: kind phase
"""
_CRUX_LABELS = """
crux: definition.id exposedName gateway.client policyId prompt.id remoteName serverId serverName serverVersion
crux: client.name sourceId tool.name
"""

# FastMCP, Logfire, pydantic-ai, Traceloop, OpenInference, Strands, Google ADK and the Vercel AI SDK.
_INSTRUMENTATION_WORDS = """
: finish_reason role
ai: model.provider operationId response.finishReason response.id response.timestamp toolCall.id
event_loop: cycle_id parent_cycle_id
fastmcp: component.key component.type provider.type
gcp: vertex.agent.event_id vertex.agent.invocation_id
gen_ai: agent.call.id completion.#.finish_reason completion.#.role event.end_time event.start_time prompt.#.role
gen_ai: response.finish_reason tool.status
input: mime_type
llm: finish_reason provider request.type system
llm.input_messages.#.message: contents.#.message_content.type role tool_call_id tool_calls.#.tool_call.id
llm.input_messages.#.message: tool_calls.#.tool_call.function.name
llm.output_messages.#.message: contents.#.message_content.type role tool_calls.#.tool_call.id
llm.output_messages.#.message: tool_calls.#.tool_call.function.name
logfire: span_type version
mcp: request.id
openinference: span.kind
output: mime_type
pydantic_ai: active_capabilities tool.deferral.name tool.retry.cause
traceloop: span.kind
"""
_INSTRUMENTATION_LABELS = """
: agent_name model_name
agent: name
ai: model.id response.model telemetry.functionId toolCall.name
embedding: model_name
fastmcp: server.name
graph: node.id node.name node.parent_id
llm: model_name
mcp: server.name tool.name
openinference: project.name
tool: name
traceloop: entity.name entity.path workflow.name
"""

_SENTENCES = """
crux: reason
"""
_SUMMARIES = """
crux: run.name
db: operation operation.name query.summary
"""
_ROUTES = """
http: route
url: template
"""
_TARGETS = """
http: path target
url: path
"""
_URLS = """
crux: endpoint oauth.issuer oauth.resource
http: url
url: full original
"""
# SQLite's name for a database is the path of its file.
_FILES = """
code: file.path filepath
crux: definition.source.file
db: name namespace
process: executable.name executable.path
"""


def _keys_by_form(form: Form, *tables: str) -> dict[str, Form]:
    keys = []
    for table in tables:
        for line in table.strip().splitlines():
            namespace, _, names = line.partition(":")
            keys += [f"{namespace}.{name}" if namespace else name for name in names.split()]
    return dict.fromkeys(keys, form)


SAFE_KEYS = {
    **_keys_by_form("word", _OPENTELEMETRY_WORDS, _CRUX_WORDS, _INSTRUMENTATION_WORDS),
    **_keys_by_form("label", _OPENTELEMETRY_LABELS, _CRUX_LABELS, _INSTRUMENTATION_LABELS),
    **_keys_by_form("sentence", _SENTENCES),
    **_keys_by_form("summary", _SUMMARIES),
    **_keys_by_form("route", _ROUTES),
    **_keys_by_form("target", _TARGETS),
    **_keys_by_form("url", _URLS),
    **_keys_by_form("file", _FILES),
}

# The words that fields are commonly named with. Where no schema says what is a field, a shape names only these.
FIELD_WORDS = frozenset(
    """
    a account action active add address after agent all amount annotations answer api app arg args argument arguments
    array asset assignee assistant at attachment attachments attributes author authorization base before block blocks
    body branch by cache call calls capabilities case category channel children choice choices city class client code
    column columns command comment comments commit completion config content contents context cost count country created
    currency current cursor customer customers data database dataset date day days default definition definitions delete
    delta depth description destination detail details diff directory doc document documents domain draft dry duration
    edit edits element email enabled encoding end entities entity entries entry error errors event events exclude
    expression field fields file filename files filter filters finish first folder force format from full function group
    has hash head header headers height hint history host id ids image images in include index info input inputs
    instructions internal invoice is issue item items json jsonrpc key keys keyword keywords kind kwargs label labels
    language last lat latitude length level library limit line lines link list locale location lon longitude max message
    messages meta metadata method mime min mode model month more name names namespace new next node nodes note notes num
    number object of offset old on only op operation option options order orders org out output outputs owner page pages
    parameters params parent part parts password path paths pattern payload per phone plan port position price priority
    product progress project prompt properties property protocol provider pull quantity query question range reason
    reasoning record records recursive ref refusal region repo repository request required resource resources response
    result results role root row rows run schema scope score search selector server session since size skip sort source
    space sql start state status step steps stop stream string structured subject success summary system table tables
    tag tags target task team temperature template text thought thread ticket time timeout timestamp timezone title to
    token tokens tool tools top topic total traceparent tracestate type unit units until update updated uri url urls
    usage use user username users value values version width with year zone
    """.split()  # noqa: SIM905
)
