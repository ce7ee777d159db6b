// Requests to the inbox's API. An error has a `status`, any `fields`, and a message for people.

import { parseJson } from "./dom.js";
import { refusals } from "./inbox-words.js";

const ROOT = new URL("../", import.meta.url);
export const PAGE = 20;

export function get(path, query = {}) {
  const given = new URLSearchParams(Object.entries(query).filter(([, value]) => value != null && value !== ""));
  return request(`${path}?${given}`, { signal: AbortSignal.timeout(20_000) });
}

/** Null if it has gone. */
export const getOne = (path, query) =>
  get(path, query).catch((error) => {
    if (error.status !== 404) throw error;
    return null;
  });

export const post = (path, body) =>
  request(path, { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) });

/** The first `count` items of a list, whether it has more, and whether the server left any out. */
export async function firstOf(path, count, query) {
  const items = [];
  let hasHidden = false;
  while (items.length <= count) {
    const limit = Math.min(count + 1 - items.length, 1000);
    const page = await get(path, { ...query, limit, after: items.at(-1)?.cursor });
    items.push(...page);
    hasHidden ||= page.hasHidden;
    if (page.length < limit) break;
  }
  return { items: items.slice(0, count), hasMore: items.length > count, hasHidden };
}

async function request(path, options) {
  let [status, body] = [0, null];
  try {
    const response = await fetch(new URL(path, ROOT), { ...options, redirect: "manual" });
    status = response.type === "opaqueredirect" ? 401 : response.status; // to a login
    body = status === 204 ? null : parseJson(await response.text());
    if (response.headers.has("Inbox-Hidden")) body.hasHidden = true;
    if (response.ok) return body;
  } catch {} // no network, or a proxy's page of HTML
  const message = (refusals[status] ?? refusals[0]) + (status === 422 ? (body?.detail ?? "") : "");
  throw Object.assign(new Error(message), { status, fields: body?.fields });
}
