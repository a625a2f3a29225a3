"""A span's model and token counts, in the GenAI conventions or OpenInference."""

from typing import Any

from crux_local.ingest.instrumentations.reading import integer, text
from crux_local.runs.spans import ModelCall, Report

_MODELS = ("gen_ai.request.model", "gen_ai.response.model", "llm.model_name")
_INPUT = ("gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens", "llm.token_count.prompt")
_OUTPUT = ("gen_ai.usage.output_tokens", "gen_ai.usage.completion_tokens", "llm.token_count.completion")
_MODEL_KEYS = frozenset((*_MODELS, *_INPUT, *_OUTPUT))
_AGENT_OPERATIONS = ("invoke_agent", "invoke_workflow", "create_agent")


def _first(attributes: dict[str, Any], keys: tuple[str, ...]) -> Any:
    for key in keys:
        value = attributes.get(key)
        if value is not None and value != "":
            return value
    return None


def read(report: Report) -> None:
    span, attributes = report.span, report.detail.attributes
    kind = attributes.get("openinference.span.kind")
    if kind != "LLM" and _MODEL_KEYS.isdisjoint(attributes):
        return
    # The root of a Crux run repeats the totals of the calls under it.
    if span.is_root and report.run_id:
        return
    call = ModelCall(
        model=text(_first(attributes, _MODELS)),
        input_tokens=integer(_first(attributes, _INPUT)),
        output_tokens=integer(_first(attributes, _OUTPUT)),
        is_total=kind in ("AGENT", "CHAIN") or attributes.get("gen_ai.operation.name") in _AGENT_OPERATIONS,
    )
    # LlamaIndex traces a model's private methods too, such as `OpenAI._prepare_chat_with_tools`, which send nothing.
    only_names_a_model = call.is_total or (kind == "LLM" and "._" in span.name)
    if call.input_tokens is not None or call.output_tokens is not None or not only_names_a_model:
        span.model = call
