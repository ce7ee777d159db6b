// The reviews that wait for this person, or for others after them, each followed until it has ended.

import { approvalCard } from "./card.js";
import { fill, h } from "./dom.js";
import { saveDraft } from "./drafts.js";
import { getOne, post } from "./inbox-api.js";
import { askedLine, describe, ending, leadUp, seats, sentences, steps, whatTheyDid } from "./inbox-facts.js";
import { liveList } from "./inbox-list.js";
import { say } from "./inbox-words.js";

const read = (id, messages) => getOne(`reviews/${encodeURIComponent(id)}`, { messages });

export function waitingTab(me, linkedId) {
  const list = liveList({
    path: "pending",
    alsoListed: { mine: true },
    keyOf: (review) => review.review_id,
    emptyText: say.nothingWaits,
    entryFor: async ({ review_id }, dismiss) => entry(await read(review_id), me, dismiss),
  });
  async function refresh() {
    if (linkedId) await list.add([{ review_id: linkedId }]);
    linkedId = null;
    return list.refresh();
  }
  return { element: list.element, refresh };
}

/** Its card is made anew from the stored record whenever that changes what it shows or allows. */
function entry(first, me, dismiss) {
  const element = h("div.entry");
  if (!first) return { element: fill(element, h("section.card.closed", {}, h("p", {}, say.gone), dismiss)), update() {} };
  const [progress, after, conversation] = [h("div"), h("div.actions"), leadUp(first)];
  const draftKey = `${me.name} ${first.review_id}`; // so that it outlives another person's edit
  const ownVotes = ({ decisions }) => decisions.filter(({ by }) => by === me.name).length;
  let [review, seenId] = [first, first.id];
  let card, drawn, told, isGone, wasRefused;

  // After an edit, a tap that was meant for the old arguments must not approve the new.
  const isUnseen = () => !isGone && review.can_decide && review.id !== seenId;
  const goOn = h("button", { onclick: () => (([seenId, wasRefused] = [review.id, false]), draw(), element.focus()) }, say.showLatest);

  function allowed() {
    if (isGone || isUnseen()) return [];
    return review.allowed_decisions.filter((type) => review.can_decide || (review.can_reject && type === "reject"));
  }

  function newCard({ id, name, args, user, asked_at, ...rest }, allowedDecisions) {
    const made = approvalCard(
      {
        ...{ id, name, args, draftKey, allowedDecisions },
        description: describe(review),
        proposedArgs: rest.proposed_args,
        schema: rest.args_schema,
        expiresAt: rest.expires_at,
        reader: user,
        details: [conversation, progress],
      },
      (decision) => decide({ id, ...decision }),
    );
    made.firstChild.after(askedLine(user, asked_at));
    made.append(after);
    return made;
  }

  function draw() {
    const [decisions, hadFocus] = [allowed(), element.contains(document.activeElement)];
    if (drawn !== (drawn = JSON.stringify([review.id, review.args, decisions]))) {
      const height = card?.offsetHeight ?? 0;
      fill(element, (card = newCard(review, decisions)));
      card.style.minHeight = `${height}px`; // so that the cards below stay put
      told = null;
    }
    // Filling it again would drop a selection that is about to be copied.
    if (told !== (told = JSON.stringify([review.version, review.status, isGone, wasRefused]))) {
      const refusal = wasRefused && say.tooLate;
      fill(progress, seats(review), steps(review, me), decisions.length > 0 && refusal && h("p.problem", {}, refusal));
      if (!decisions.length) card.close(sentences(refusal, why()));
      const next = isUnseen() ? goOn : (isGone || !review.can_reject) && dismiss;
      if (after.firstChild !== next) fill(after, next);
    }
    if (hadFocus && !element.contains(document.activeElement)) element.focus({ preventScroll: true });
  }

  function why() {
    if (isGone) return say.gone;
    const last = !["expired", "withdrawn"].includes(review.status) && review.decisions.at(-1);
    if (isUnseen()) return sentences(say.changed, last && whatTheyDid(last, me));
    return sentences(last && !ownVotes(review) && say.first, last && whatTheyDid(last, me), ending(review));
  }

  function show(latest) {
    if (latest?.version < review.version) return; // a slow answer, overtaken by a later one
    if (latest && ownVotes(latest) > ownVotes(review)) saveDraft(draftKey); // it is in the record now
    [review, isGone] = [latest ?? review, !latest];
    draw();
  }

  /** The answer comes only once the model has spoken. Meanwhile, polling shows what is stored. */
  async function decide(decision) {
    const votes = ownVotes(review);
    wasRefused = false;
    try {
      show(await post(`reviews/${first.review_id}/decide`, decision));
    } catch (error) {
      if ([403, 404, 409].includes(error.status)) {
        const latest = await read(first.review_id, 0);
        // An earlier press may have got through, though its answer did not come back.
        wasRefused = !latest || ownVotes(latest) === votes;
        show(latest);
      }
      throw error;
    }
  }

  async function update(listed) {
    const hasEnded = isGone || (review.status !== "open" && ["ok", "error", "not_run"].includes(review.outcome));
    if (listed || !hasEnded) show(listed ?? (await read(first.review_id, 0)));
  }

  draw();
  return { element, update };
}
