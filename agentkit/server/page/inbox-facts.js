// What is known of a review, in words: who asked, what led to it, who decided, and how it ended.

import { h, printable } from "./dom.js";
import { fieldsOf, isSame, shown, valueAt } from "./fields.js";
import { outcomes, say } from "./inbox-words.js";
import { dateAndTime, language } from "./words.js";

export const sentences = (...all) => all.filter(Boolean).join(language === "zh" ? "" : " ");

export const askedLine = (user, time) => h("p.quiet", {}, say.asked(printable(user ?? "?"), dateAndTime(time)));

export function leadUp({ messages, user }) {
  if (!messages) return h("p.quiet", {}, say.noLeadUp);
  const lines = messages.map(({ role, text }) =>
    h(`p.${role}`, {}, h("b", {}, role === "user" ? printable(user ?? "?") : say.assistant), printable(text)),
  );
  return lines.length > 0 && h("details.lead-up", { open: true }, h("summary", {}, say.leadUp), lines);
}

export function seats({ status, reviewers, waiting_for }) {
  const filled = say.seats(reviewers.length - waiting_for.length, reviewers.length);
  return status === "open" && h("p.seats", {}, `${filled} · ${say.needs(waiting_for)}`);
}

const naming = (sentence, by, me) => sentence(by === me.name ? say.you : printable(by)).replace(/(\w)(已)/, "$1 $2");

export const whatTheyDid = ({ by, decision }, me) => naming(say[decision], by, me);

export const whatTheyFound = ({ by, happened }, me) => naming(happened ? say.foundDone : say.foundNotDone, by, me);

const quoted = (text) => text && h("q", {}, printable(text));

const line = (text, time, ...more) => h("p.vote", {}, text, " ", h("time.quiet", {}, dateAndTime(time)), more);

export const findingLine = (finding, me) => finding && line(whatTheyFound(finding, me), finding.time, quoted(finding.result));

/** Each decision, and then what is known of how the call ended. */
export const steps = (review, me) => [
  review.decisions.map((vote) =>
    vote.voided_args
      ? line(h("del", {}, whatTheyDid(vote, me)), vote.time, h("span.void", {}, voided(vote.voided_args, review)))
      : line(whatTheyDid(vote, me), vote.time, quoted(vote.message)),
  ),
  findingLine(review.finding, me),
  review.error && h("p.vote", {}, say.toolSaid, quoted(review.error)),
];

function voided(then, { args, args_schema }) {
  const changed = fieldsOf(then, args_schema).filter(({ path, value }) => !isSame(value, valueAt(args, path)));
  const values = changed.map(({ label, path, value }) => `${label} ${shown(value, path)}`);
  return values.length ? say.voided(values) : say.voidedAlone;
}

/** A rule's description may quote arguments that an edit has replaced. */
export const describe = ({ description, args, proposed_args }) =>
  description && !isSame(args, proposed_args) ? say.beforeTheEdit(description) : description;

export function ending({ status, outcome, waiting_for, is_running, finding }) {
  if (status === "open") return say.needs(waiting_for);
  if (finding) return finding.happened ? outcomes.ok : outcomes.no_effect;
  if (status === "approved") return is_running ? say.running : outcomes[outcome];
  return say[`${status}Note`] ?? outcomes.not_run;
}
