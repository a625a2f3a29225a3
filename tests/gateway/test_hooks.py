import anyio
import pytest

from crux_local.errors import CruxError
from tests.gateway.harness import eventually, outcomes, text_of
from tests.support.mock_server import tool

pytestmark = pytest.mark.anyio


def decisions(steps):
    return [(step.details["policy"], step.details["action"]) for step in steps]


async def test_rewrites_and_patches_chain_by_priority_and_only_return_values_count(project):
    crm = project.server("crm", 'prefix = "crm_"')
    project.hooks("""
@on("pre_tool_call")
def second(call):
    return Rewrite({"text": call.arguments["text"] + " second"})

@on("pre_tool_call")
async def third(call):
    return Rewrite({"text": call.arguments["text"] + " third"})

@on("pre_tool_call", pattern="crm_{echo,other}", priority=1)
def first(call):
    return Rewrite({"text": call.arguments["text"] + " first"})

@on("pre_tool_call", pattern="crm_other")
def matches_another_tool(call):
    return Block()

@on("pre_tool_call", priority=200)
def edits_in_place(call):
    call.arguments["text"] = "edited"

@on("tool_result", priority=2)
async def shout(call, result):
    return result.map_text(str.upper)

@on("tool_result", priority=1)
def summarise(call, result):
    return ToolResult.of("sent " + call.arguments["text"])
""")
    async with project.session() as session:
        result = await session.call("crm_echo", {"text": "zero"})
    assert crm.received()[0]["arguments"] == {"text": "zero first second third"}
    assert text_of(result) == "SENT ZERO FIRST SECOND THIRD"
    assert decisions(project.steps("policy", tool="crm_echo")) == [
        *((f"hook {name}", "rewrite") for name in ("first", "second", "third")),
        *((f"hook {name}", "patch") for name in ("summarise", "shout")),
    ]


async def test_a_hook_may_cancel_or_answer_and_only_an_answer_reaches_result_hooks(project):
    crm = project.server("crm", 'require_approval = ["cached"]', tools=[tool("delete"), tool("cached")])
    project.hooks("""
@on("pre_tool_call")
def decide(call):
    return Block("Not on a Friday.") if call.name == "delete" else ToolResult.of("from the cache")

@on("tool_result")
def sign(call, result):
    return ToolResult.of(result.text + ", signed")
""")
    async with project.session() as session:
        refused, answered = await session.call("delete"), await session.call("cached")
    assert refused.is_error and text_of(refused).endswith("Not on a Friday.")
    assert not answered.is_error and text_of(answered) == "from the cache, signed"
    assert crm.received() == []
    assert outcomes(project.steps(tool="delete")) == [("policy", "blocked")]
    assert decisions(project.steps("policy", tool="cached")) == [("hook decide", "handle"), ("hook sign", "patch")]


async def test_rewritten_arguments_must_fit_the_schema(project):
    crm = project.server("crm")
    project.hooks('@on("pre_tool_call")\ndef spoil(call):\n    return Rewrite({"text": 7})')
    async with project.session() as session:
        assert "do not fit the input schema" in text_of(await session.call("echo", {"text": "fine"}))
    assert crm.received() == []


async def test_a_hooks_result_is_made_to_fit_an_output_schema(project):
    def giving(name, **properties):
        return tool(name, outputSchema={"type": "object", "properties": properties, "required": list(properties)})

    text, number = {"type": "string"}, {"type": "number"}
    project.server("crm", tools=[giving("wrapped", result=text), giving("pair", a=number, b=text)])
    project.hooks("""
@on("pre_tool_call")
def answer(call):
    return ToolResult.of(call.arguments["text"]) if "text" in call.arguments else None

@on("tool_result")
def redact(call, result):
    return result.map_text(lambda text: text.replace("hunter2", "***"))
""")
    reply = {"content": [{"type": "text", "text": "hunter2"}], "structuredContent": {"a": 1, "b": "is hunter2"}}
    async with project.session() as session:
        assert (await session.call("wrapped", {"text": "12"})).structured_content == {"result": "12"}
        assert (await session.call("pair", {"text": '{"a": 1, "b": ""}'})).structured_content == {"a": 1, "b": ""}
        unfit = await session.call("pair", {"text": "words"})
        redacted = await session.call("pair", {"reply": reply})
    assert (unfit.is_error, text_of(unfit)) == (True, "words")
    assert (text_of(redacted), redacted.structured_content) == ("***", {"a": 1, "b": "is ***"})


async def test_a_faulty_hook_costs_its_call_and_nothing_more(project, caplog):
    faults = ["raises", "exits", "says_no", "unsendable", "hangs", "spoils_result"]
    crm = project.server("crm", tools=[tool(name) for name in (*faults, "fine")])
    project.hooks("""
import asyncio, sys
on("pre_tool_call", pattern="raises")(lambda call: int(call.arguments["text"]))
on("pre_tool_call", pattern="exits")(lambda call: sys.exit(1))
on("pre_tool_call", pattern="says_no")(lambda call: {"cancel": True})
on("pre_tool_call", pattern="unsendable")(lambda call: ToolResult.of(object()))
on("pre_tool_call", pattern="hangs")(lambda call: asyncio.sleep(60))
on("tool_result", pattern="spoils_result")(lambda call, result: 1 / 0)
""")
    project.set(hook_timeout_secs=0.5)
    async with project.session() as session:
        for name in faults:
            result = await session.call(name, {"text": "a private remark"})
            assert result.is_error and "private" not in text_of(result)
        assert not (await session.call("fine")).is_error
    assert [call["name"] for call in crm.received()] == ["spoils_result", "fine"]
    assert "hooks.py:4: ValueError" in caplog.text
    assert "returned a dict, where it may return Block, Rewrite, ToolResult or None" in caplog.text
    assert "private remark" not in caplog.text and b"private remark" not in project.stored


async def test_a_sync_hook_that_blocks_holds_up_no_other_call(project):
    crm = project.server("crm", tools=[tool("waits"), tool("releases")])
    project.hooks("""
import pathlib, threading
released = threading.Event()

@on("pre_tool_call", pattern="waits")
def wait(call):
    pathlib.Path(__file__).with_name("waiting").touch()
    released.wait(20)

on("tool_result", pattern="releases")(lambda call, result: released.set())
""")
    async with project.session() as session, anyio.create_task_group() as tasks:
        tasks.start_soon(session.call, "waits")
        await eventually((project.folder / "waiting").exists)
        await session.call("releases")
    assert [call["name"] for call in crm.received()] == ["releases", "waits"]


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        ('@on("before_call")\ndef f(call): pass', 'hooks.py:2: @on takes an event first: "pre_tool_call"'),
        ('@on("tool_result")\ndef f(call): pass', "a tool_result hook takes (call, result)"),
        ('@on("pre_tool_call", pattern=["a"])\ndef f(call): pass', "pattern must be a glob"),
        ("def pre_tool_call(call): pass", "has no hooks"),
        ("def f(:", "hooks.py:2: SyntaxError"),
        ("import nothing_of_the_kind", "No module named 'nothing_of_the_kind'"),
        ("int('a private remark')", "hooks.py:2: ValueError"),
    ],
)
def test_a_bad_hooks_file_stops_the_gateway_from_starting(project, source, complaint):
    project.server("crm")
    project.hooks(source)
    with pytest.raises(CruxError) as raised:
        project.gateway()
    assert complaint in str(raised.value) and "private" not in str(raised.value)


@pytest.mark.parametrize(
    ("before", "after", "complaint"),
    [
        ("", '[gateway]\nhooks = "absent.py"', "no hooks file at"),
        ("", '[gateway]\nhook = "hooks.py"', "crux.toml:9: gateway: unknown key 'hook'. Did you mean 'hooks'?"),
        ("", '[gatway]\nhooks = "hooks.py"', "unknown key 'gatway'"),
        ("", '[mcp.gateway]\nhooks = "hooks.py"', "go under [gateway]"),
        ("", '[[gateway]]\nhooks = "hooks.py"', "one pair of brackets"),
        ('hooks = "hooks.py"\n', "", "go under [gateway]"),
        ("", 'hooks = "hooks.py"', "It belongs under [gateway]"),
        ("", "[gateway]\ncheck_secs = 0", "check_secs"),
    ],
)
def test_misplaced_settings_are_refused_since_they_would_guard_nothing(project, before, after, complaint):
    project.config.write_text(before + project.server("crm").toml("crm") + after)
    with pytest.raises(CruxError) as raised:
        project.gateway()
    assert complaint in str(raised.value)
