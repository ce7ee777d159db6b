// Drives the real AG-UI client: one JSON command in on each line, one JSON report out.
import { createInterface } from "node:readline";
import { HttpAgent } from "@ag-ui/client";

const [url, threadId] = process.argv.slice(2);
const connect = () => new HttpAgent({ url, threadId, headers: { "X-User": "li" } });
let agent = connect();

for await (const line of createInterface({ input: process.stdin })) {
  const { reload, messages = [], ...parameters } = JSON.parse(line);
  if (reload) agent = connect();
  agent.addMessages(messages);
  const events = [];
  let thrown = null;
  await agent
    .runAgent(parameters, { onEvent: ({ event }) => void events.push(event) })
    .catch((error) => (thrown = String(error)));
  console.log(JSON.stringify({ events, thrown, messages: agent.messages }));
}
