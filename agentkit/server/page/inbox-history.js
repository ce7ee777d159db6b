// Closed reviews and settled outcomes, searched by reviewer, decision, tool and date.

import { fill, h, isEnter, printable } from "./dom.js";
import { loadDraft, saveDraft } from "./drafts.js";
import { fieldList } from "./fields.js";
import { PAGE, firstOf } from "./inbox-api.js";
import { askedLine, ending, steps } from "./inbox-facts.js";
import { decisions, say, statuses } from "./inbox-words.js";

export function historyTab(me) {
  const draftKey = JSON.stringify([me.tenant, me.name]);
  const typed = loadDraft(draftKey);
  const input = (type) => h("input", { type, autocapitalize: "off", onkeydown: (event) => void (isEnter(event) && search()) });
  const choice = h("select", {}, Object.entries(decisions).map(([value, label]) => h("option", { value: value === "any" ? "" : value }, label)));
  const controls = { by: input("text"), decision: choice, name: input("text"), since: input("date"), until: input("date") };
  const fields = Object.entries(controls).map(([name, control]) => {
    control.value = typed[name] ?? "";
    control.oninput = () => saveDraft(draftKey, Object.assign(typed, { [name]: control.value.trim() }));
    return h("label", {}, say[name], control);
  });
  const hidden = h("p.quiet", { role: "status" });
  const results = h("div.cards");
  const notice = h("p.empty", { role: "status" });
  const more = h("button.more", { hidden: true, onclick: () => load({ ...asked, count: asked.count + PAGE }) }, say.more);
  const form = h("div.card.search", { role: "search" }, fields, h("button.primary", { onclick: search }, say.search));
  const element = h("div", {}, form, hidden, results, notice, more);
  let asked = fromTheForm();
  let drawn;

  function fromTheForm() {
    const { by, decision, name, since, until } = typed;
    return { count: PAGE, query: { by, decision, name, since: midnight(since, 0), until: midnight(until, 1) } };
  }

  function search() {
    load(fromTheForm());
  }

  function load(wanted) {
    asked = wanted;
    refresh().catch((error) => fill(notice, error.message));
  }

  async function refresh() {
    if (element.hidden) return;
    const mine = asked;
    const { items, hasMore, hasHidden } = await firstOf("history", mine.count, mine.query);
    if (mine !== asked) return;
    more.hidden = !hasMore;
    fill(hidden, hasHidden && say.someHidden);
    fill(notice, !items.length && say.nothingFound);
    // Drawing it again would drop a selection that is about to be copied.
    if (drawn !== (drawn = JSON.stringify(items))) fill(results, items.map((review) => record(review, me)));
  }

  return { element, refresh };
}

/** In the browser's own zone, `later` days after that date. */
function midnight(date, later) {
  const time = new Date(`${date}T00:00`);
  time.setDate(time.getDate() + later);
  return time.toJSON();
}

const record = (review, me) =>
  h(
    "section.card.closed",
    { "aria-label": review.name },
    h("h2", {}, printable(review.name), " ", h(`span.status.${review.status}`, {}, statuses[review.status])),
    askedLine(review.user, review.asked_at),
    fieldList(review.args, review.args_schema, review.proposed_args),
    steps(review, me),
    h("p.seats", {}, ending(review)),
  );
