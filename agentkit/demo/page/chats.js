// This browser's chats, so that there is a way back to one that waits.

import { withStaff } from "./client.js";
import { h } from "./shared/dom.js";
import { $, list } from "./view.js";
import { waits } from "./words.js";

const KEY = "agentkit demo chats";
const IDLE_ONES_KEPT = 8;

export const threadId = location.hash.slice(1) || crypto.randomUUID();
history.replaceState(null, "", `#${threadId}`);
addEventListener("hashchange", () => location.reload());

const needsYou = (chat) => chat.waits || chat.draft;

function stored() {
  try {
    return JSON.parse(localStorage.getItem(KEY)) ?? [];
  } catch {
    return [];
  }
}

/** What is in the box, which outlasts the tab. */
export const draft = {
  saved: stored().find(({ id }) => id === threadId)?.draft ?? "",
  keep: (text) => noteChat({ id: threadId, draft: text }),
};

/** `chat` is `{id, title, waits, version, draft}`. */
export function noteChat(chat) {
  const all = stored();
  const known = all.find(({ id }) => id === chat.id);
  known ? Object.assign(known, chat) : all.unshift(chat);
  try {
    localStorage.setItem(KEY, JSON.stringify(all.filter((each, n) => needsYou(each) || (each.title && n < IDLE_ONES_KEPT))));
  } catch {} // the address still leads back
  showChats();
}

export async function checkOtherChats() {
  for (const { id, version } of stored().filter((each) => each.waits === "staff" && each.id !== threadId)) {
    if ((await withStaff(id)).version !== version) noteChat({ id, waits: "news" });
  }
}

function showChats() {
  const link = ({ id, title, draft, waits: state }) => {
    const mark = waits[state ?? (draft && id !== threadId && "draft")];
    return h("li", {}, h("a", { href: `#${id}`, "aria-current": id === threadId && "page" }, h("span", {}, title ?? draft), mark && h("em", {}, mark)));
  };
  const chats = stored().filter(({ id, title }) => title || id !== threadId);
  list($("#chats"), chats.sort((a, b) => !a.waits - !b.waits), link);
  list($("#waiting"), chats.filter(needsYou), link);
}

addEventListener("storage", showChats);
showChats();
