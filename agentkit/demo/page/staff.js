// What the chat has with staff, and the way to act as one of them.

import { h } from "./shared/dom.js";
import { fieldList } from "./shared/fields.js";
import { $, button, list } from "./view.js";
import { labelled, people, roles, toolTitle, verdicts, words } from "./words.js";

const HOLDERS = { staff: "li", manager: "wang" };

export function actAs(wanted = Object.keys(HOLDERS)) {
  const link = (name, role) => h("a.person", { href: `inbox/${name}`, target: name }, words.actAs(people[name], roles[role]));
  return wanted.map((role) => link(HOLDERS[role], role));
}

/** `asking` is the id of the one that `ask(id)` was last given, and that `withdraw(id)` may follow. */
export function showReviews(reviews, asking, ask, withdraw) {
  const items = reviews.map((review) => ({ ...review, isAsking: review.id === asking }));
  const wasAsking = $("#staff .confirm");
  list($("#staff"), items, ({ id, name, args: { reason, ...args }, edited, status, verdict, waitingFor, heldBy, canWithdraw, hasStarted, isAsking }) => {
    const awaited = status === "open" ? words.open(waitingFor.map((role) => roles[role]).join(words.and)) : words.unknown;
    const standing = verdict ? (verdicts[verdict] ?? verdicts.resolved) : awaited;
    const actions = isAsking
      ? [h("strong", {}, words.withdrawing), button(words.keep, () => ask()), button(words.withdrawNow, () => withdraw(id))]
      : [actAs(status === "unknown" ? undefined : waitingFor), canWithdraw && button(words.withdraw, () => ask(id))];
    return h(
      "section.review",
      {},
      h("h2", {}, toolTitle(name), " · ", standing),
      edited && h("p", {}, h("strong", {}, words.changedByStaff)),
      fieldList(args, labelled(args)),
      h("p", {}, verdict ? ({ user: words.afterYou, staff: words.afterStaff }[heldBy] ?? (hasStarted ? words.hasStarted : words.onItsWay)) : words.keepChatting),
      h(isAsking ? "div.confirm" : "div", {}, actions),
    );
  });
  if (!wasAsking) $("#staff .confirm button")?.focus();
}
