import { appendFileSync } from 'node:fs'
import { createMCPClient } from '@ai-sdk/mcp'
import { Experimental_StdioMCPTransport } from '@ai-sdk/mcp/mcp-stdio'
import { openai } from '@ai-sdk/openai'
import { LegacyOpenTelemetry } from '@ai-sdk/otel'
import { generateText, stepCountIs, tool } from 'ai'
import { z } from 'zod'

import { OpenTelemetry } from '@ai-sdk/otel'
import { NodeSDK } from '@opentelemetry/sdk-node'
import { registerTelemetry } from 'ai'

const sdk = new NodeSDK()
sdk.start()
if (process.env.OTEL_SERVICE_NAME.endsWith('-legacy')) {
  registerTelemetry(new LegacyOpenTelemetry())
} else {
  registerTelemetry(new OpenTelemetry())
}

function log(tool, status) {
  appendFileSync(process.env.CALL_LOG, JSON.stringify({ server: null, tool, status }) + '\n')
}

const localTools = {
  add_days: tool({
    description: 'Adds days to a day of the month.',
    inputSchema: z.object({ day: z.number(), days: z.number() }),
    execute: async ({ day, days }) => {
      log('add_days', days < 0 ? 'error' : 'ok')
      if (days < 0) throw new RangeError('No going back to CANARY_error')
      return day + days
    },
  }),
  send_reminder: tool({
    description: 'Sends a reminder.',
    inputSchema: z.object({ text: z.string() }),
    needsApproval: true,
    execute: async () => log('send_reminder', 'ok'),
  }),
}

const [command, ...args] = JSON.parse(process.env.LIBRARY_COMMAND)
const clients = []
try {
  clients.push(await createMCPClient({ transport: new Experimental_StdioMCPTransport({ command, args }) }))
  clients.push(await createMCPClient({ transport: { type: 'http', url: process.env.WEATHER_URL } }))
  await generateText({
    model: openai('gpt-4o'),
    tools: { ...(await clients[0].tools()), ...(await clients[1].tools()), ...localTools },
    stopWhen: stepCountIs(10),
    prompt: 'Plan the loan for CANARY_prompt',
  })
} finally {
  await Promise.all(clients.map((client) => client.close()))
  await sdk.shutdown()
}
