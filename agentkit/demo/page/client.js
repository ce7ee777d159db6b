// The AG-UI route, with no library. The server keeps the thread, so a request carries only what is new.

import { parseJson } from "./shared/dom.js";

async function ask(url, body) {
  const post = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(url, body ? post : { signal: AbortSignal.timeout(15_000) }); // a hung poll would hold up messages
  if (response.ok) return response;
  throw Object.assign(new Error(await response.text()), { status: response.status });
}

/** One run. Returns its last event, or one like it if the request broke off. */
export async function request(input, onEvent) {
  try {
    const response = await ask("agent", { runId: crypto.randomUUID(), messages: [], ...input });
    for await (const event of events(response)) {
      if (event.type === "RUN_FINISHED" || event.type === "RUN_ERROR") return event;
      onEvent(event);
    }
  } catch (error) {
    if (error.status) return { code: "http_error", message: error.message };
  }
  return { code: "offline" };
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read()).done; ) {
    const frames = (rest + read.value).split("\n\n");
    rest = frames.pop();
    for (const frame of frames) if (frame.startsWith("data:")) yield parseJson(frame.slice(5));
  }
}

export const withStaff = async (threadId) => (await ask(`agent/reviews?${new URLSearchParams({ threadId })}`)).json();

export const withdraw = (threadId, reviewId) => ask(`agent/reviews/withdraw?${new URLSearchParams({ threadId, reviewId })}`, {});

/** Each call in a snapshot's messages, with its result if it has one. */
export function callsIn(messages) {
  const results = new Map(messages.map((message) => [message.toolCallId, message]));
  return messages
    .flatMap((message) => message.toolCalls ?? [])
    .map(({ id, function: call }) => ({ id, name: call.name, args: parseJson(call.arguments), result: results.get(id) }));
}
