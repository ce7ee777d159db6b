// The cards on which the user decides.

import { approvalCard } from "./shared/card.js";
import { $, button, keepingFocus } from "./view.js";
import { labelled, toolTitle, words } from "./words.js";

const open = new Map(); // by interrupt id. A card stays as it is, with its caret, while it is open.

export const openInterrupts = () => [...open.values()].map(({ interrupt }) => interrupt);

/** `answer(entry)` sends a resume entry, and resolves to whether the server used it. */
export function showApprovals(interrupts, answer) {
  for (const id of open.keys()) if (!interrupts.some((each) => each.id === id)) close(id);
  for (const interrupt of interrupts.filter(({ id }) => !open.has(id))) {
    open.set(interrupt.id, { interrupt, card: $("#approvals").appendChild(cardFor(interrupt, answer)) });
  }
}

export function closeApproval(toolCallId) {
  for (const { id } of openInterrupts().filter((each) => each.toolCallId === toolCallId)) close(id);
}

/** Only what was typed stays. The chat has the stored call, which may have run with other arguments. */
function close(id) {
  const { card, interrupt } = open.get(id);
  open.delete(id);
  if (!card.hasDraft()) return remove(card);
  keepingFocus(() => card.close(words.keptDraft));
  for (const stale of card.querySelectorAll(".description, .fields")) stale.remove();
  card.querySelector("h2").textContent = card.ariaLabel = words.closed(toolTitle(interrupt.metadata.name));
  card.append(button(words.dismiss, () => remove(card)));
}

function cardFor({ id, expiresAt, metadata: { name, args, argsSchema, allowedDecisions } }, answer) {
  const call = { id, name, args, allowedDecisions, expiresAt, schema: labelled(args, argsSchema) };
  const asking = { title: words.allow(toolTitle(name)), description: words.yoursToDecide };
  const card = approvalCard({ ...call, ...asking }, async ({ type, args, message }) => {
    const payload = type === "reject" ? { approved: false, reason: message } : { approved: true, editedArgs: args };
    if (await answer({ interruptId: id, status: "resolved", payload })) remove(card);
  });
  card.tabIndex = -1;
  return card;
}

// To the next card itself, and not its button, which a held Enter would press.
const remove = (card) => keepingFocus(() => card.remove(), () => $(".card:not(.closed)"));
