// The reviewer's page: three tabs, kept up to date for as long as it is in view.

import { fill, h, printable } from "./dom.js";
import { get } from "./inbox-api.js";
import { historyTab } from "./inbox-history.js";
import { unknownTab } from "./inbox-unknown.js";
import { waitingTab } from "./inbox-waiting.js";
import { say } from "./inbox-words.js";
import { language } from "./words.js";

const POLL_MS = 3000;
const [caller, nav, main, trouble] = [h("span"), h("nav"), h("main"), h("p.trouble", { role: "alert" })];
let me, tabs, timer, isPolling, isAskedAgain;

function open(person) {
  me = person;
  const linkedId = new URLSearchParams(location.search).get("review")?.replace(/\W/g, ""); // or a chat app's full stop
  const made = { waiting: waitingTab(me, linkedId), unknown: unknownTab(me), history: historyTab(me) };
  tabs = Object.entries(made).map(([name, tab]) => {
    const badge = h("span.badge", { "aria-live": "polite" });
    return { ...tab, name, badge, link: h("a", { href: `#${name}` }, say[name], badge) };
  });
  fill(nav, tabs.map((tab) => tab.link));
  fill(main, tabs.map((tab) => tab.element));
  showTab();
}

function showTab() {
  const current = tabs.find((tab) => location.hash === `#${tab.name}`) ?? tabs[0];
  for (const tab of tabs) {
    tab.element.hidden = tab !== current;
    tab.link.ariaCurrent = tab === current ? "page" : null;
  }
}

async function catchUp() {
  const person = await get("me");
  if (person.name !== me?.name || person.tenant !== me.tenant) open(person); // someone else may have signed in, in another tab
  fill(caller, say.caller(printable(person.name), person.roles));
  for (const { refresh, badge } of tabs) {
    const count = (await refresh()) ?? "";
    if (badge.textContent !== count) fill(badge, count);
  }
  const waiting = tabs[0].badge.textContent;
  document.title = waiting ? `(${waiting}) ${say.title}` : say.title;
}

async function poll() {
  isAskedAgain = isPolling;
  if (isPolling) return;
  clearTimeout(timer);
  isPolling = true;
  const problem = await catchUp().then(() => "", (error) => error.message);
  if (trouble.textContent !== problem) fill(trouble, problem);
  isPolling = false;
  timer = setTimeout(poll, isAskedAgain ? 0 : document.hidden ? 10 * POLL_MS : POLL_MS);
}

document.documentElement.lang = language;
document.title = say.title;
fill(document.body, h("header", {}, h("h1", {}, say.title), caller), nav, main, trouble);
addEventListener("hashchange", () => tabs && (showTab(), poll()));
addEventListener("online", poll);
document.addEventListener("visibilitychange", poll);
poll();
