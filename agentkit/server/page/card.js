// The approval card. Load card.css too, and serve this folder's files side by side.
//
//   approvalCard(call, decide) returns an element.
//
// call: {id, name, args} and, if there are any, {title, description, schema (the JSON Schema of
//   args), allowedDecisions, expiresAt, canRemember, proposedArgs (shown as "before"), details (a
//   node to show above the buttons), draftKey (default: id), reader (who will see an edit or a
//   reason, if not the person at the card)}. Read it with parseJson of dom.js.
// decide(decision) gets {type: "approve", remember?}, {type: "edit", args}, {type: "reject",
//   message?} or {type: "respond", message}. The card is busy until its promise settles. If that
//   resolves, the draft is forgotten. If it rejects, the draft stays, and the card shows the
//   error's `message`, and its `fields` (those of InvalidAnswerError) beside their inputs.
// element.close(text) says why it can no longer be decided. It shows `args`, and apart from them
//   what had been typed.
// element.hasDraft() is whether anything has been typed.
//
// A new card with the same draftKey, after a reload too, has what was typed. Keep the element
// itself while you can, for the caret. The card moves the focus only when its own button is pressed.

import { fill, h, isEnter, isInexact, printable } from "./dom.js";
import { loadDraft, saveDraft } from "./drafts.js";
import { fieldList } from "./fields.js";
import { editForm } from "./form.js";
import { dateAndTime, words } from "./words.js";

export function approvalCard(call, decide) {
  const { args, schema, draftKey = call.id, allowedDecisions = ["approve", "edit", "reject"] } = call;
  const allows = (type) => allowedDecisions.includes(type);
  const draft = { typed: {}, message: "", isEditing: false, saying: null, ...loadDraft(draftKey) };
  const [body, actions] = [h("div"), h("div.actions")];
  const notice = h("p.notice", { role: "status" });
  const title = printable(call.title ?? call.name);
  const card = h(
    "section.card",
    { "aria-label": title, "data-id": call.id },
    h("h2", {}, title),
    call.description && h("p.description", {}, printable(call.description)),
    body,
    call.details,
    call.expiresAt && h("p.deadline", {}, words.deadline(dateAndTime(call.expiresAt))),
    notice,
    actions,
  );
  const remember = h("input", { type: "checkbox" });
  const isEdited = () => draft.isEditing && Object.keys(draft.typed).length > 0;
  let form, isBusy, isClosed;

  // The second click of a double click would land on whatever has taken the first one's place.
  const button = (label, act, style = "") =>
    h(`button${style}`, { type: "button", onclick: (event) => isBusy || event.detail > 1 || act() }, label);

  function change(changes, toFocus) {
    saveDraft(draftKey, Object.assign(draft, changes));
    say("");
    draw();
    card.querySelector(toFocus)?.focus();
  }

  function draw() {
    form = draft.isEditing && editForm(args, schema, draft.typed, () => (saveDraft(draftKey, draft), drawActions()));
    const hint = call.reader && h("p.reader", {}, words.seesEdit(printable(call.reader)));
    fill(body, form ? [hint, form.element] : fieldList(args, schema, call.proposedArgs));
    drawActions();
  }

  function drawActions() {
    if (draft.saying) return fill(actions, messageBox(draft.saying));
    fill(
      actions,
      call.canRemember && !isEdited() && h("label.remember", {}, remember, words.remember),
      (allows("approve") || (isEdited() && allows("edit"))) && button(isEdited() ? words.approveEdited : words.approve, approve, ".primary"),
      allows("edit") && !form && button(words.edit, () => change({ isEditing: true }, ".form [id]"), ".edit"),
      form && button(words.discard, () => change({ isEditing: false, typed: {} }, ".edit")),
      ["reject", "respond"]
        .filter(allows)
        .map((type) => button(words[type], () => change({ saying: type }, ".message input"), `.${type}`)),
    );
  }

  function messageBox(type) {
    const input = h("input", { value: draft.message, autocomplete: "off" });
    const confirm = () => {
      const message = input.value.trim();
      if (message || type === "reject") send({ type, ...(message && { message }) });
      else input.focus();
    };
    input.oninput = () => saveDraft(draftKey, Object.assign(draft, { message: input.value }));
    input.onkeydown = (event) => void (isEnter(event) && !event.repeat && !isBusy && !isClosed && confirm());
    return [
      h("label.message", {}, words[`${type}Label`], input),
      call.reader && h("p.reader", {}, words.hearsReason(printable(call.reader))),
      button(words[`${type}Now`], confirm, type === "reject" ? ".danger" : ".primary"),
      button(words.back, () => change({ saying: null }, `.${type}`)),
    ];
  }

  function approve() {
    if (!isEdited()) return send({ type: "approve", ...(remember.checked && { remember: true }) });
    const edit = form.edited();
    if (edit.errors.length) refuse({ fields: edit.errors });
    else if (hasInexact(edit.args)) refuse({ message: words.inexact });
    else send({ type: "edit", args: edit.args });
  }

  async function send(decision) {
    card.ariaBusy = isBusy = true; // not `disabled`, which would drop the keyboard's place
    say(words.sending);
    try {
      await decide(decision);
      saveDraft(draftKey);
      if (!isClosed) say("");
    } catch (error) {
      if (!isClosed) refuse(error);
    } finally {
      card.ariaBusy = isBusy = false;
    }
  }

  function refuse({ message, fields = [] }) {
    const isAllMarked = form && !form.mark(fields).length && fields.length > 0;
    say(isAllMarked ? words.checkFields : message, true);
    if (card.contains(document.activeElement)) card.querySelector("[aria-invalid=true]")?.focus();
  }

  function say(text, isProblem = false) {
    fill(notice, text).classList.toggle("problem", isProblem);
  }

  card.hasDraft = () => isEdited() || draft.message !== "";
  card.close = (text) => {
    card.classList.add("closed");
    if (!isClosed) {
      const typed = [isEdited() && form.changedRows(), draft.message && actions.querySelector(".message")];
      fill(body, fieldList(args, schema, call.proposedArgs));
      fill(actions, typed.some(Boolean) && h("div.form.unsent", {}, h("p", {}, words.unsent), typed));
    }
    isClosed = true;
    for (const each of card.querySelectorAll("button, .deadline")) each.remove();
    for (const each of card.querySelectorAll("input, textarea, select")) {
      Object.assign(each, { readOnly: true, disabled: each.matches("select"), oninput: null });
    }
    say(text);
  };
  draw();
  return card;
}

const hasInexact = (value) => isInexact(value) || (value instanceof Object && Object.values(value).some(hasInexact));
