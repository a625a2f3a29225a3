// One scripted session with the official TypeScript client. It prints every message that the client sent and got.
// Usage: node session.mjs SETTINGS, a JSON object of: modules, script, root, and either command or url.
import { createRequire } from 'node:module'
import { pathToFileURL } from 'node:url'

const settings = JSON.parse(process.argv[2])
const require = createRequire(`${settings.modules}/`)
const { Client } = require('@modelcontextprotocol/sdk/client/index.js')
const { StdioClientTransport } = require('@modelcontextprotocol/sdk/client/stdio.js')
const { StreamableHTTPClientTransport } = require('@modelcontextprotocol/sdk/client/streamableHttp.js')
const types = require('@modelcontextprotocol/sdk/types.js')

const capabilities = { roots: { listChanged: true }, sampling: {}, elicitation: { form: {} } }
const client = new Client({ name: 'scripted', version: '1' }, { capabilities })
client.setRequestHandler(types.ListRootsRequestSchema, () => ({
  roots: [{ uri: pathToFileURL(settings.root).href, name: 'root' }],
}))
client.setRequestHandler(types.CreateMessageRequestSchema, () => ({
  role: 'assistant',
  model: 'scripted',
  content: { type: 'text', text: 'A sampled answer' },
}))
client.setRequestHandler(types.ElicitRequestSchema, () => ({ action: 'accept', content: { name: 'Ada' } }))

const transport = settings.url
  ? new StreamableHTTPClientTransport(new URL(settings.url))
  : new StdioClientTransport({
      command: settings.command[0],
      args: settings.command.slice(1),
      env: process.env,
      stderr: 'pipe',
    })
let stderr = ''
transport.stderr?.on('data', (data) => (stderr += data))

const sent = []
const received = []
const send = transport.send.bind(transport)
transport.send = (message, options) => {
  sent.push(message)
  return send(message, options)
}
// The client calls a handler that is already there before its own.
transport.onmessage = (message) => received.push(message)

// A failure is part of the transcript.
const attempt = (request) => request.catch(() => {})
const call = (name, args = {}, options) => attempt(client.callTool({ name, arguments: args }, undefined, options))

// Both servers ask for the roots in their own time, and say when they have them.
async function until(condition) {
  for (let tries = 0; tries < 500 && !condition(); tries++) {
    await new Promise((resolve) => setTimeout(resolve, 20))
  }
}

const scripts = {
  async everything() {
    await until(() => received.some((message) => JSON.stringify(message).includes('Roots updated')))
    await client.listTools()
    await client.ping()
    await attempt(client.setLoggingLevel('debug'))
    await call('echo', { message: 'naïve 😀 "quoted"\n' })
    await call('get-sum', { a: 1.5, b: 2 })
    await call('get-sum', { a: 'not a number' })
    await call('no-such-tool')
    await call('get-tiny-image')
    await call('get-annotated-message', { messageType: 'error', includeImage: true })
    await call('get-structured-content', { location: 'Chicago' })
    await call('get-resource-links', { count: 2 })
    await call('get-roots-list')
    await call('trigger-sampling-request', { prompt: 'Hello' })
    await call('trigger-elicitation-request')
    await call('trigger-long-running-operation', { duration: 0.2, steps: 2 }, { onprogress() {} })
    await attempt(client.listResources())
    await attempt(client.listResourceTemplates())
    await attempt(client.readResource({ uri: 'demo://resource/static/document/architecture.md' }))
    await attempt(client.readResource({ uri: 'demo://no/such/resource' }))
    await attempt(client.listPrompts())
    await attempt(client.getPrompt({ name: 'args-prompt', arguments: { city: 'Oslo' } }))
    const ref = { type: 'ref/prompt', name: 'completable-prompt' }
    await attempt(client.complete({ ref, argument: { name: 'department', value: 'E' } }))
  },
  async filesystem() {
    // The gateway keeps a server's stderr, and itself holds calls until the roots apply.
    await until(() => stderr.includes('Updated allowed directories') || stderr.includes('crux gateway'))
    await client.listTools()
    await call('list_allowed_directories')
    await call('read_text_file', { path: `${settings.root}/inside.txt` })
    await call('read_text_file', { path: `${settings.root}/../outside.txt` })
    await attempt(client.listResources())
  },
}

await client.connect(transport)
await scripts[settings.script]()
await client.close()
process.stdout.write(JSON.stringify({ sent, received, stderr }), () => process.exit(0))
