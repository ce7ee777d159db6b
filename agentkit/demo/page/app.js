// When the page makes a request, and what it does with the answer.

import { closeApproval, openInterrupts, showApprovals } from "./approvals.js";
import { showAudit } from "./audit.js";
import { answerCalls, redraw, tools } from "./browser-tools.js";
import { checkOtherChats, draft, noteChat, threadId } from "./chats.js";
import { callsIn, request, withStaff, withdraw } from "./client.js";
import { composer } from "./composer.js";
import { drawFrame } from "./frame.js";
import { showReviews } from "./staff.js";
import { dropStreamed, showMessages, showStreamed } from "./transcript.js";
import { $, button, say, showProgress } from "./view.js";
import { words } from "./words.js";

const POLL_MS = 1500;
const otherTabs = new BroadcastChannel(`agentkit ${threadId}`);
const box = composer(`chat ${threadId}`, draft, (message, options) => inTurn(() => send(message, options)));
const sleep = (ms) => new Promise((wake) => setTimeout(wake, ms));
let [messages, calls, reviews] = [[], [], []];
let seen; // the version of staff's outcomes that the page shows. None means that it has to catch up.
let withdrawing; // the id of the review that the user is asked about
let queue = Promise.resolve();

/** One thing at a time, as a thread takes one run at a time. */
function inTurn(work) {
  const done = queue.then(work);
  queue = done.catch(() => {});
  return done;
}

/** Send what is new, and go on until the page has nothing left to run. */
async function run(news) {
  const before = standing();
  let wasSkipped = false;
  for (let next = news; ; ) {
    const ending = await request({ threadId, tools, ...next }, (event) => {
      if (event.type === "TEXT_MESSAGE_CONTENT") showStreamed(event);
      if (event.type === "MESSAGES_SNAPSHOT") showSnapshot(event.messages);
      if (event.type === "STATE_SNAPSHOT") showAudit(event.snapshot.audit ?? []);
      if (event.type === "CUSTOM" && event.name === "warning") wasSkipped = true;
      if (event.type === "CUSTOM" && event.name === "progress") showProgress(event.value);
      if (event.type === "TOOL_CALL_RESULT") showProgress();
      // The call is past its card, so other tabs need not wait for a slow reply to close theirs.
      if (event.type === "TOOL_CALL_RESULT") otherTabs.postMessage({ settled: event.toolCallId });
    });
    if (ending.code === "thread_busy") {
      await sleep(500); // repeating a request is safe
      continue;
    }
    // A failed run lists no interrupts, so keep those whose calls are still open.
    const isOpen = ({ toolCallId }) => !calls.find(({ id }) => id === toolCallId)?.result;
    const interrupts = ending.outcome ? (ending.outcome.interrupts ?? []) : openInterrupts().filter(isOpen);
    showApprovals(interrupts, (entry) => inTurn(() => answer(entry)));
    next = { messages: ending.outcome ? answerCalls(calls, interrupts) : [] };
    if (next.messages.length) continue;
    if (news) otherTabs.postMessage({});
    showEnding(ending);
    // A check that finds nothing new must not wipe what the user is reading.
    const hasNews = standing() !== before && $("#status").textContent !== words.tooLate; // which this news explains
    if (news || !ending.outcome || hasNews) sayEnding(ending);
    return { ...ending, wasSkipped };
  }
}

const standing = () => [messages.length, ...openInterrupts().map(({ id }) => id)].join();

function showSnapshot(latest) {
  [messages, calls] = [latest, callsIn(latest)];
  showMessages(messages, calls);
  redraw(calls);
  box.confirm(messages);
}

function showEnding({ code }) {
  dropStreamed();
  showProgress();
  $("#offline").hidden = code !== "offline";
  $("#welcome").hidden = !!$("#messages p");
  if (code === "offline") seen = undefined;
  remember();
}

function sayEnding({ outcome, code, message }) {
  if (code === "run_failed" || code === "http_error") say(words.failed, button(words.tryAgain, () => inTurn(retry)), message);
  else if (code === "run_refused") say(words.refused, null, message);
  else say(outcome && openInterrupts().length ? words.yourTurn : "");
}

async function send(message, { cancelling = [] } = {}) {
  // Words are no answer to a card, and must not cancel one unless the user says so.
  const isHeldUp = () => openInterrupts().some(({ id }) => !cancelling.includes(id));
  if (!isHeldUp()) {
    say(words.working);
    const resume = openInterrupts().map(({ id }) => ({ interruptId: id, status: "cancelled" }));
    const { code, message: detail } = await run({ messages: [message], resume });
    if (messages.some(({ id }) => id === message.id)) return void inTurn(poll);
    if (code === "run_refused") return;
    if (code === "interrupt_open") await run(); // one that this tab has missed
    if (!isHeldUp()) return say(words.notSent, null, detail);
  }
  const shown = openInterrupts().map(({ id }) => id);
  say(words.decideFirst, button(shown.length > 1 ? words.cancelAllAndSend(shown.length) : words.cancelAndSend, () => box.sendTyped({ cancelling: shown })));
}

async function answer(entry) {
  say(words.working);
  const { code, message, metadata, wasSkipped } = await run({ resume: [entry] });
  if (openInterrupts().some(({ id }) => id === entry.interruptId)) {
    const why = { invalid_answer: words.invalid(message), offline: words.unconfirmed }[code] ?? words.failed;
    throw { message: why, fields: metadata?.fields };
  }
  if (wasSkipped) say(words.overtaken);
  return !wasSkipped;
}

function retry() {
  say(words.working);
  return run({});
}

/** Ask what is with staff, and fetch the thread only when something has come of it. */
async function poll() {
  let found;
  try {
    found = await withStaff(threadId);
    await checkOtherChats();
  } catch {
    [seen, $("#offline").hidden] = [undefined, false];
    return;
  }
  if (found.version !== seen) {
    seen = found.version;
    await run();
  }
  reviews = found.reviews;
  if (withdrawing && !mayWithdraw(withdrawing)) say(words.tooLate);
  askToWithdraw(withdrawing);
  remember();
}

const mayWithdraw = (wanted) => reviews.some(({ id, canWithdraw }) => id === wanted && canWithdraw);

/** With no id, stops asking. */
function askToWithdraw(id) {
  withdrawing = mayWithdraw(id) ? id : undefined;
  showReviews(reviews, withdrawing, askToWithdraw, (id) => (askToWithdraw(), say(words.working), inTurn(() => withdrawNow(id))));
}

async function withdrawNow(id) {
  let status;
  while ((status = (await withdraw(threadId, id).catch((error) => error)).status) === 409) {
    say(words.busy);
    await sleep(500);
  }
  const outcome = { 200: words.withdrawn, 410: words.tooLate }[status] ?? words.notWithdrawn;
  say(outcome); // at once, as a poll can wait for a slow model
  await poll();
  say(outcome); // news of the thread has cleared the line
}

function remember() {
  const title = messages.find(({ role }) => role === "user")?.content.slice(0, 80);
  const waits = openInterrupts().length ? "you" : reviews.length ? "staff" : null;
  if (title) noteChat({ id: threadId, title, waits, ...(seen !== undefined && { version: seen }) });
}

otherTabs.onmessage = ({ data: { settled } }) => (settled ? closeApproval(settled) : inTurn(run));
// Another browser or device may have decided in the meantime.
addEventListener("focus", () => openInterrupts().length && (seen = undefined));
drawFrame(box.submit);
for (;;) {
  await inTurn(poll);
  await sleep(POLL_MS);
}
