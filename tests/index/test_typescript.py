import msgspec
import pytest

from crux_local.runs.vocabulary import AuthoredSettings

IMPORTS = (
    'import { mcp, stdio, streamableHttp } from "@use-crux/mcp"; '
    'import { prompt, context, when, match, memory } from "@use-crux/core";\n'
)
CRM = IMPORTS + 'export const crm = mcp({ id: "crm", transport: stdio({ command: "crm" }) });'


def uses(snapshot, label):
    (prompt,) = [each for each in snapshot.prompts if each.label == label]
    return [use.label for use in prompt.uses], prompt.dynamic


def test_a_server_is_read_without_its_secrets(indexed):
    snapshot = indexed(
        {
            "src/servers.ts": IMPORTS
            + """
export const crm = mcp<{ token: string }>({
  id: "crm", // the CRM
  transport: streamableHttp({
    url: "https://ann:hunter2@crm.example/v1/ghp_aB3dE6gH9jK2mN5pQ8sT1vW4yZ7bC0eF3hJ6?key=hunter3#hunter4",
    headers: { Authorization: "Bearer hunter5", 'X-Team': `hunter6` },
  }),
  tools: { allow: ["search", 'up\\u0064ate'] as const, prefix: "crm_" },
});
const files = mcp({
  id: "files",
  transport: { type: "stdio", command: "/usr/bin/node", args: ["--key", "hunter7"], env: { KEY: "hunter8" } },
  tools: { deny: ["rm"] },
});"""
        }
    )
    crm, files = snapshot.servers
    assert (crm.id, crm.file, crm.line, crm.dynamic) == ("crm", "src/servers.ts", 3, ())
    assert crm.authored == AuthoredSettings(
        transport="streamable-http",
        endpoint="https://crm.example/v1/•••",
        header_names=("Authorization", "X-Team"),
        prefix="crm_",
        allow=("search", "update"),
    )
    assert (files.authored.executable, files.authored.variable_names) == ("node", ("KEY",))
    assert (files.authored.allow, files.authored.deny) == (None, ("rm",))
    assert b"hunter" not in msgspec.json.encode(snapshot)


@pytest.mark.parametrize(
    ("fields", "dynamic"),
    [
        ("id: process.env.ID", {"id"}),
        ("id: `crm-${tenant}`", {"id"}),
        ("id: flag ? 'a' : 'b'", {"id"}),
        ("transport: makeTransport()", {"transport"}),
        ("transport: streamableHttp({ url: process.env.URL ?? 'http://a' })", {"endpoint"}),
        ("transport: streamableHttp({ url: 'http://a', headers: { ...auth() } })", {"header_names"}),
        ("transport: stdio({ command: process.execPath, args: [path] })", {"executable", "arguments_digest"}),
        ("tools: { allow: ['a', ...more] }", {"allow"}),
        ("tools: { allow: grown }", {"allow"}),
        ("tools: { prefix: reassigned }", {"prefix"}),
        ("tools: selection()", {"allow", "deny", "prefix"}),
        ("...overrides", {"id", "transport", "allow", "deny", "prefix"}),
    ],
)
def test_what_is_not_a_literal_is_dynamic(indexed, fields, dynamic):
    source = "const grown = ['a']; grown.push(x); let reassigned = 'a'; reassigned += 'b';"
    source += f"mcp({{ id: 'crm', transport: stdio({{ command: 'x' }}), {fields} }})"
    (found,) = indexed({"a.ts": IMPORTS + source}).servers
    assert set(found.dynamic) == dynamic
    assert found.id == (None if "id" in dynamic else "crm")
    for field in dynamic - {"id"}:
        assert getattr(found.authored, field) == getattr(AuthoredSettings(), field)


@pytest.mark.parametrize("field", ["transport: async ({ a }) => stdio(a)", "transport() {}", "transport: pick"])
def test_a_function_is_a_resolver(indexed, field):
    (found,) = indexed({"a.ts": IMPORTS + f"function pick() {{}}; mcp({{ id: 'a', {field} }})"}).servers
    assert (found.authored, found.dynamic) == (AuthoredSettings(transport="resolver"), ())


def test_constants_are_followed_across_files(indexed):
    (found,) = indexed(
        {
            "settings.ts": "export const HOST = 'https://crm.example'; export default { read: ['a', 'b'] };",
            "a.ts": IMPORTS
            + """
            import names, { HOST } from "./settings.js";
            const id = "c" + "rm", base = Object.freeze({ prefix: `${id}_` });
            mcp({ id, transport: streamableHttp({ url: new URL(`${HOST}/v1`) }),
                  tools: { ...base, allow: [...names.read, "c"] } } satisfies Config);""",
        }
    ).servers
    assert (found.id, found.dynamic) == ("crm", ())
    assert found.authored == AuthoredSettings(
        "streamable-http", endpoint="https://crm.example/v1", prefix="crm_", allow=("a", "b", "c")
    )


def test_a_parameter_hides_a_constant(indexed):
    source = "const id = 'outer'; export const make = ({ id }: Options) => mcp({ id, transport: t });"
    (found,) = indexed({"a.ts": IMPORTS + source}).servers
    assert (found.id, found.label) == (None, "a.ts:2")


@pytest.mark.parametrize(
    ("source", "count"),
    [
        ('import { mcp as server } from "@use-crux/mcp"; server({ id: "a" })', 1),
        ('import * as crux from "@use-crux/mcp"; crux.mcp({ id: "a" })', 1),
        ('const { mcp } = require("@use-crux/mcp"); mcp({ id: "a" })', 1),
        ('const { mcp: server, stdio } = require("@use-crux/mcp"); server({ id: "a" })', 1),
        (IMPORTS + 'mcp /* why */ ({ id: "a" }); notmcp({ id: "b" })', 1),
        ('import { mcp } from "./kit"; mcp({ id: "a" })', 1),
        ('import { mcp } from "another"; mcp({ id: "a" })', 0),
        ('function mcp(x) {}; mcp({ id: "a" })', 0),
        ('app.mcp({ id: "a" })', 0),
        (IMPORTS + '// mcp({ id: "a" })\nconst text = `mcp({ id: "b" })`', 0),
        (IMPORTS + 'function f(mcp) { mcp({ id: "a" }) }', 0),
    ],
)
def test_only_cruxs_function_declares(indexed, source, count):
    assert len(indexed({"a.js": source, "kit.js": 'export * from "@use-crux/mcp"'}).servers) == count


@pytest.mark.parametrize(
    ("statement", "entry", "files"),
    [
        ('import { crm as c } from "../lib/crm"', "c", {}),
        ('import * as all from "../lib"', "all.crm", {"lib/index.ts": "export * from './crm.js'"}),
        ('import c from "../lib/b"', "c", {"lib/b.mts": "export { crm as default } from './crm'"}),
        ('import { s } from "../lib/b"', "s.crm", {"lib/b.ts": "export * as s from './crm'"}),
        ('import { all } from "../b"', "...all", {"b.ts": "import {crm} from './lib/crm'; export const all = [crm]"}),
        ('const { c } = require("../b.cjs")', "c", {"b.cjs": "module.exports = { c: require('./lib/crm').crm }"}),
        (
            'import { get } from "../b"',
            "get()",
            {
                "b.ts": "import { crm } from './lib/crm'; export function get() { return crm }",
            },
        ),
        (
            'import { crm } from "@/crm"',
            "crm",
            {
                "tsconfig.json": '{ "extends": "./tsconfig.base", /* comment */ }',
                "tsconfig.base.json": '{ "compilerOptions": { "paths": { "@/*": ["./lib/*"] } } }',
            },
        ),
        ('import { crm } from "lib/crm"', "crm", {"jsconfig.json": '{"compilerOptions": {"baseUrl": "."}}'}),
        ('import { crm } from "#crm"', "crm", {"package.json": '{"imports": {"#crm": "./lib/crm.js"}}'}),
        ('import { crm } from "@acme/lib"', "crm", {"lib/package.json": '{"name": "@acme/lib", "main": "crm.ts"}'}),
    ],
)
def test_imports_are_followed(indexed, statement, entry, files):
    page = f"{IMPORTS}{statement}; prompt({{ id: 'p', use: [{entry}] }}); const view = <b>hi</b>;"
    assert uses(indexed({"lib/crm.ts": CRM, "app/page.tsx": page, **files}), "p") == (["crm"], ())


def test_use_goes_through_contexts_and_conditions(indexed):
    snapshot = indexed(
        {
            "a.ts": CRM
            + """
            import { outer as again } from './a';
            const server = (id) => mcp({ id });
            const inner = context({ id: "inner", use: [crm, again] });
            export const outer = context({ use: [inner, memory({})] });
            const a = mcp({ id: "a" }), b = mcp({ id: "b" }), c = mcp({ id: "c" });
            prompt({ id: "p", use: [outer, when(() => true, a), flag && b, match({ on: f, cases: { k: [c] } })] });
            prompt({ id: "q", use: [crm, ...extra()] });
            prompt({ id: "r", use: [server("s")] });"""
        }
    )
    (p,) = [each for each in snapshot.prompts if each.id == "p"]
    assert [(use.kind, use.label, use.via, use.conditional) for use in p.uses] == [
        ("context", "outer", None, False),
        ("server", "a", None, True),
        ("server", "b", None, True),
        ("server", "c", None, True),
        ("context", "inner", "outer", False),
        ("server", "crm", "inner", False),
    ]
    assert p.dynamic == ()
    assert uses(snapshot, "q") == (["crm"], ("use",))
    assert uses(snapshot, "r") == (["a.ts:4"], ())
    users = [prompt.label for prompt in snapshot.prompts if any(use.id == "crm" for use in prompt.uses)]
    assert users == ["inner", "outer", "p", "q"]


def test_a_change_is_noticed_in_any_function_however_many_names_there_are(indexed):
    source = "".join(f"const l{n} = ['t']; mcp({{ id: 's{n}', tools: {{ allow: l{n} }} }});\n" for n in range(120))
    source += "function later(l2) { l1\n  // more\n  .push('u'); l2.pop(); l119[0] = 'u'; use(l3, l4.length) }"
    snapshot = indexed({"a.ts": IMPORTS + source})
    assert [server.id for server in snapshot.servers if server.authored.allow != ("t",)] == ["s1", "s119"]


def test_cycles_and_doubling_end(indexed):
    doubling = "const s0 = 'x', l0 = ['x'];" + "".join(
        f"const s{n + 1} = s{n} + s{n}, l{n + 1} = [...l{n}, ...l{n}];" for n in range(60)
    )
    snapshot = indexed(
        {
            "a.ts": "export * from './b'; export { x } from './b';",
            "b.ts": "export * from './a'; export { x } from './a';",
            "c.ts": IMPORTS + doubling + "import { x, y } from './a';"
            "mcp({ id: s60, tools: { allow: l60 } }); prompt({ id: 'p', use: [x, y] })",
        }
    )
    assert {"id", "allow"} <= set(snapshot.servers[0].dynamic)
    assert uses(snapshot, "p") == ([], ("use",))


def test_a_bom_crlf_and_a_syntax_error_elsewhere_change_nothing(indexed):
    snapshot = indexed({"a.ts": ("\ufeff" + CRM + "\nfunction broken( {").replace("\n", "\r\n").encode()})
    assert [(each.id, each.line, each.dynamic) for each in snapshot.servers] == [("crm", 2, ())]
    assert [each.file for each in snapshot.skipped] == ["a.ts"]
