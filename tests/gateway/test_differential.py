"""The tap's scripted session, directly and through the gateway. Every way in which they may differ is listed here."""

import pytest

from tests.tap.test_differential import calls_in, root, server_command, transcript  # noqa: F401


def exchanges(session, asker):
    """Each request from one side, with its reply. The gateway numbers a server's requests anew."""
    requests, replies = (session["sent"], session["received"])[:: 1 if asker == "client" else -1]
    reply_to = {each["id"]: each for each in replies if "method" not in each}
    return [
        (each["method"], each.get("params"), reply_to[each["id"]].get("result") or reply_to[each["id"]].get("error"))
        for each in requests
        if "method" in each and "id" in each
    ]


def notifications(session):
    """The gateway announces new tools only when they differ from those that the client has listed."""
    every = [each for each in session["received"] if "id" not in each]
    return [each for each in every if each["method"] != "notifications/tools/list_changed"]


@pytest.mark.parametrize("name", ["everything", "filesystem"])
def test_a_session_differs_only_in_the_listed_ways(project, root, name):  # noqa: F811
    server = server_command(name, root)
    project.launch(name, server)
    direct = transcript(name, root, command=server)
    through = transcript(name, root, command=project.command("gateway"))

    pairs = zip(exchanges(direct, "client"), exchanges(through, "client"), strict=True)
    for (method, params, expected), (_, _, reply) in pairs:
        if method == "initialize":
            # It has its own name, and its lists can always change, since a server may be restarted.
            assert reply["serverInfo"]["name"] == "crux-gateway"
            expected["serverInfo"] = reply["serverInfo"]
            for kind in expected["capabilities"].keys() & {"tools", "prompts", "resources"}:
                expected["capabilities"][kind]["listChanged"] = True
        if params and params.get("name") == "no-such-tool":
            # No server is asked about a tool that none lists. This one would answer with an error result.
            assert reply["code"] == -32602
        elif reply != expected and expected.get("code") == -32601:
            # It knows that no server has the capability, and names the method.
            assert reply == expected | {"data": method}
        else:
            assert reply == expected, method
    assert exchanges(through, "server") == exchanges(direct, "server") != []
    assert notifications(through) == notifications(direct)
    assert len(project.steps("call")) == len(calls_in(direct)) and len(project.runs()) == 1
