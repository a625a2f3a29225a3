// Drives a gateway with the official TypeScript client, and prints what it saw as JSON.
// It reads a plan from argv: { modules, release, era, command | url + headers, folder, pidFile }.
import { readFileSync } from "node:fs";
import { createRequire } from "node:module";

const plan = JSON.parse(process.argv[2]);
const load = createRequire(`${plan.modules}/`);
const v1 = plan.release === 1;
const sdk = v1
  ? Object.assign({}, ...["client/index", "client/stdio", "client/streamableHttp", "types"].map((part) => load(`@modelcontextprotocol/sdk/${part}.js`)))
  : { ...load("@modelcontextprotocol/client"), ...load("@modelcontextprotocol/client/stdio") };

const client = new sdk.Client(
  { name: "typescript", version: "1" },
  { capabilities: { elicitation: {} }, versionNegotiation: { mode: plan.era === "modern" ? { pin: "2026-07-28" } : "legacy" } },
);
const asked = [];
client.setRequestHandler(v1 ? sdk.ElicitRequestSchema : "elicitation/create", async ({ params }) => {
  asked.push(params.message);
  return { action: "accept", content: {} };
});
await client.connect(
  plan.url
    ? new sdk.StreamableHTTPClientTransport(new URL(plan.url), { requestInit: { headers: plan.headers } })
    : new sdk.StdioClientTransport({ command: plan.command[0], args: plan.command.slice(1), env: process.env }),
);
const call = (name, args, options) =>
  v1 ? client.callTool({ name, arguments: args }, undefined, options) : client.callTool({ name, arguments: args }, options);
const text = (result) => result.content.map((part) => part.text ?? part.type).join(" ");

const seen = { names: (await client.listTools()).tools.map((tool) => tool.name) };
const path = `${plan.folder}/note.txt`;
await call("fs_write_file", { path, content: "hello" });
seen.asked = asked;
seen.image = text(await call("all_get-tiny-image", {}));

let meanwhile;
const killed = await call("all_trigger-long-running-operation", { duration: 60, steps: 600 }, {
  onprogress: () => {
    meanwhile ??= call("fs_read_text_file", { path }).finally(() => process.kill(Number(readFileSync(plan.pidFile, "utf8")), "SIGKILL"));
  },
});
seen.killed = text(killed);
seen.meanwhile = (await meanwhile).structuredContent;
seen.recovered = text(await call("all_echo", { message: "back" }));
await client.close();
console.log(JSON.stringify(seen));
