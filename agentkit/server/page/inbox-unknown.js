// The approved calls that may or may not have taken effect, for a person to settle.

import { fill, h, printable } from "./dom.js";
import { loadDraft, saveDraft } from "./drafts.js";
import { fieldList } from "./fields.js";
import { getOne, post } from "./inbox-api.js";
import { askedLine, findingLine, sentences, whatTheyFound } from "./inbox-facts.js";
import { liveList } from "./inbox-list.js";
import { say } from "./inbox-words.js";
import { dateAndTime, words } from "./words.js";

export const unknownTab = (me) =>
  liveList({
    path: "unknown",
    keyOf: (call) => call.id,
    emptyText: say.nothingUnknown,
    entryFor: (call, dismiss) => entry(call, me, dismiss),
  });

function entry(call, me, dismiss) {
  const draftKey = `${me.name} ${call.id}`;
  const note = h("input", { value: loadDraft(draftKey).note, autocomplete: "off" });
  note.oninput = () => saveDraft(draftKey, { note: note.value });
  const notice = h("p.notice", { role: "status" });
  // A double click on the Dismiss above would land here.
  const button = (label, happened) =>
    h("button", { onclick: (event) => event.detail > 1 || resolve(happened) }, label);
  const actions = h("div.actions", {}, button(say.happened, true), button(say.didNotHappen, false));
  const doubt = h("p", {}, say.doubt, " ", h("span.quiet", {}, say.unknownSince(dateAndTime(call.found_at))));
  const typed = h("div", {}, h("p", {}, h("label.message", {}, say.note, note)));
  const element = h(
    "section.card",
    { "aria-label": call.name },
    h("h2", {}, printable(call.name)),
    askedLine(call.user, call.asked_at),
    doubt,
    fieldList(call.args),
    h("p", {}, say.key, h("code", {}, call.idempotency_key)),
    typed,
    notice,
    actions,
  );
  let isSending, isClosed, sent;

  /** From the stored finding, whoever made it. */
  async function close() {
    const { finding } = (await getOne(`unknown/${call.id}`)) ?? {};
    if (isClosed || finding === null) return;
    isClosed = true;
    const isOwn = finding?.by === me.name && (!sent || sent.happened === finding.happened);
    const unused = note.value.trim() !== finding?.result && note.value && `${words.unsent} ${note.value}`;
    if (element.contains(document.activeElement)) element.focus({ preventScroll: true });
    element.classList.add("closed");
    saveDraft(draftKey);
    doubt.remove();
    fill(typed, findingLine(finding, me), unused && h("p.quiet", {}, unused));
    fill(notice, sentences(sent && !isOwn && say.tooLate, finding ? whatTheyFound(finding, me) : say.gone));
    notice.classList.remove("problem");
    fill(actions, dismiss);
  }

  async function resolve(happened) {
    if (isSending) return;
    element.ariaBusy = isSending = true;
    fill(notice, words.sending).classList.remove("problem");
    sent = { happened, result: note.value.trim() };
    try {
      await post(`unknown/${call.id}/resolve`, sent).catch((error) => {
        if (![404, 409].includes(error.status)) throw error;
      });
      await close();
    } catch (error) {
      if (!isClosed) fill(notice, error.message).classList.add("problem");
    } finally {
      element.ariaBusy = isSending = false;
    }
  }

  return { element, update: (listed) => listed || isClosed || close() };
}
