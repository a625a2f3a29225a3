"""A client's messages, as JSON values. They are never parsed into models, so that nothing in them is lost."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import msgspec

from crux_local import limits
from crux_local.runtime import protocol
from crux_local.runtime.protocol import Json, RpcError, as_object
from crux_local.surrogates import replace_lone_surrogates

RequestId = str | int
# These are the requests during which a server can ask a client of the newer era for something.
CAN_NEED_INPUT = ("tools/call", "prompts/get", "resources/read")
# A question is a request from a server to the client. These are the methods, with the capability that each needs.
CAPABILITY_FOR = {"roots/list": "roots", "sampling/createMessage": "sampling", "elicitation/create": "elicitation"}


class ClientChannel(Protocol):
    """The way back to a client, in either protocol era."""

    def notify(self, method: str, params: Json) -> None: ...

    async def ask(self, questions: dict[str, Json]) -> Json:
        """Each question has a `method` and `params`, and its answer has the same key. Raises `RpcError`."""


@dataclass(eq=False)
class ClientRequest:
    method: str
    params: Json
    channel: ClientChannel
    # The client's answer to `roots/list`, once it has been asked during this request.
    roots: Json | None = None

    @property
    def meta(self) -> Json:
        return as_object(self.params.get("_meta"))

    def string_param(self, key: str) -> str:
        """Returns a parameter that the gateway needs in order to route the request. Raises `RpcError`."""
        value = self.params.get(key)
        if not isinstance(value, str):
            raise RpcError(protocol.INVALID_PARAMS, f"{self.method} needs `{key}`, as a string")
        return value


async def ask_one(channel: ClientChannel, method: str, params: Json, key: str = "question") -> Json:
    answers = await channel.ask({key: {"method": method, "params": params}})
    answer = answers.get(key)
    if not isinstance(answer, dict):
        raise RpcError(protocol.INVALID_PARAMS, f"the client gave no answer to {method}")
    return answer


def as_id(value: Any) -> RequestId | None:
    return value if isinstance(value, str | int) and not isinstance(value, bool) else None


def without(fields: Mapping[str, Any], *keys: str) -> Json:
    return {key: value for key, value in fields.items() if key not in keys}


def decode_message(text: bytes) -> Json:
    """Raises `RpcError`."""
    try:
        message = msgspec.json.decode(replace_lone_surrogates(text).decode(errors="replace"))
    except RecursionError:
        raise RpcError(protocol.PARSE_ERROR, f"the message is {limits.TooDeep()}") from None
    except msgspec.DecodeError:
        raise RpcError(protocol.PARSE_ERROR, "the message is not JSON") from None
    if not isinstance(message, dict):
        raise RpcError(protocol.INVALID_REQUEST, "a message must be one JSON-RPC object")
    return message


def error_reply(id: RequestId | None, error: RpcError) -> Json:
    return {"jsonrpc": "2.0", "id": id, "error": error.as_json()}


def method_not_found(method: str) -> RpcError:
    return RpcError(protocol.METHOD_NOT_FOUND, "Method not found", method)


def too_long_error() -> RpcError:
    limit = limits.MCP_MESSAGE_BYTES // limits.MIB
    return RpcError(protocol.INVALID_REQUEST, f"a message over the limit of {limit} MiB was skipped")
