// The messages, and what came of each call.

import { h, printable } from "./shared/dom.js";
import { fieldList } from "./shared/fields.js";
import { $, list } from "./view.js";
import { endings, labelled, subjectOf, toolTitle, words } from "./words.js";

const HAS_EFFECT = ["send_email", "refund"];
const streamed = new Map();

export function showMessages(messages, calls) {
  const byId = new Map(calls.map((call) => [call.id, call]));
  const items = messages.flatMap(({ role, content, toolCalls = [] }) => [
    ...(content && (role === "user" || role === "assistant") ? [{ role, content }] : []),
    ...toolCalls.map(({ id }) => byId.get(id)).filter((call) => call.result), // an open one has a card
  ]);
  dropStreamed();
  list($("#stored"), items, (item) => (item.role ? h(`p.${item.role}`, {}, item.content) : callLine(item)));
}

/** Text as it streams. The snapshot that ends the run replaces it. */
export function showStreamed({ messageId, delta }) {
  if (!streamed.has(messageId)) streamed.set(messageId, $("#live").appendChild(h("p.assistant")));
  streamed.get(messageId).append(delta);
}

export function dropStreamed() {
  for (const bubble of streamed.values()) bubble.remove();
  streamed.clear();
}

function callLine({ name, args, result: { content, error, metadata = {} } }) {
  const { status = error ? "error" : "ok", edited, reason } = metadata;
  const ending = edited && status === "ok" ? words.doneEdited : (endings[status] ?? endings.error);
  const open = HAS_EFFECT.includes(name) && (status === "ok" || status === "unknown" || !!reason);
  const subject = !open && subjectOf(name, args);
  return h(
    "details.call",
    { "data-status": status, open },
    h("summary", {}, toolTitle(name), " · ", h("strong", {}, ending), subject && ` · ${printable(subject)}`),
    fieldList(args, labelled(args)),
    reason && h("p.error", {}, words.yourReason, reason),
    // Any other result, and every error, is worded for the model.
    name === "search_customer" && !metadata.status && !error && resultOf(content),
  );
}

function resultOf(text) {
  try {
    const found = JSON.parse(text);
    if (found.constructor === Object) return fieldList(found, labelled(found));
  } catch {}
  return h("p", {}, text);
}
