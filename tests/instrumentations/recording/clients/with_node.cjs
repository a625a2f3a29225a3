// The official TypeScript SDK, traced by Traceloop, with a span for each HTTP request. It exports OTLP JSON.
const { OTLPTraceExporter } = require('@opentelemetry/exporter-trace-otlp-http')
const { UndiciInstrumentation } = require('@opentelemetry/instrumentation-undici')
const { NodeSDK } = require('@opentelemetry/sdk-node')
const { McpInstrumentation } = require('@traceloop/instrumentation-mcp')

const instrumentation = new McpInstrumentation()
const sdk = new NodeSDK({
  traceExporter: new OTLPTraceExporter(),
  instrumentations: [instrumentation, new UndiciInstrumentation()],
})
sdk.start()

const { Client } = require('@modelcontextprotocol/sdk/client/index.js')
const { StdioClientTransport } = require('@modelcontextprotocol/sdk/client/stdio.js')
const { StreamableHTTPClientTransport } = require('@modelcontextprotocol/sdk/client/streamableHttp.js')

instrumentation.manuallyInstrument({ Client })

async function use(target) {
  const transport = target.url
    ? new StreamableHTTPClientTransport(new URL(target.url), { requestInit: { headers: target.headers } })
    : new StdioClientTransport(target)
  const client = new Client({ name: 'librarian', version: '1' })
  await client.connect(transport)
  await client.listTools()
  for (const [name, given] of JSON.parse(process.env.CALLS)) {
    await client.callTool({ name, arguments: given })
  }
  await client.close()
}

async function main() {
  for (const target of JSON.parse(process.env.TARGETS)) {
    try {
      await use(target)
    } catch (error) {
      if (process.env.SCENE !== 'failed-connects') throw error
    }
  }
  await sdk.shutdown()
}

main()
