// The box. A message is kept until the server is seen to have it, and comes back if it may not.

import { h, isEnter } from "./shared/dom.js";
import { loadDraft, saveDraft } from "./shared/drafts.js";
import { $, follow } from "./view.js";

/** `send(message)` settles when its run is over. */
export function composer(key, draft, send) {
  const [form, box] = [$("#composer"), $("#composer").text];
  const saved = loadDraft(key);
  const sending = new Map(); // message → bubble
  let returned = saved.returned ?? []; // sent again under the same id, which the server takes only once
  let kept = (box.value = saved.text ?? draft.saved);

  function save() {
    saveDraft(key, { text: box.value, returned, sending: [...sending.keys()] });
    if (box.value !== kept) draft.keep((kept = box.value)); // an idle tab must not wipe another's
  }

  function giveBack(message) {
    returned.push(message);
    box.value = [message.content, box.value].filter(Boolean).join("\n");
  }

  async function submit(content, options) {
    const id = returned.find((each) => each.content === content)?.id ?? crypto.randomUUID();
    const message = { id, role: "user", content };
    returned = returned.filter((each) => each.id !== id);
    sending.set(message, $("#live").appendChild(h("p.user.pending", {}, content)));
    $("#welcome").hidden = true;
    save();
    follow();
    box.focus();
    await send(message, options);
    if (!sending.has(message)) return;
    forget(message);
    giveBack(message);
    save();
  }

  function sendTyped(options) {
    const content = box.value.trim();
    if (!content) return;
    box.value = "";
    submit(content, options);
  }

  function forget(message) {
    sending.get(message).remove();
    sending.delete(message);
  }

  /** Returns whether a message that had come back to the box was stored after all. */
  function confirm(stored) {
    const isStored = ({ id }) => stored.some((message) => message.id === id);
    [...sending.keys()].filter(isStored).forEach(forget);
    const arrived = returned.filter(isStored);
    returned = returned.filter((each) => !isStored(each));
    for (const { content } of arrived) {
      if (`${box.value}\n`.startsWith(`${content}\n`)) box.value = box.value.slice(content.length + 1);
    }
    save();
    return arrived.length > 0;
  }

  saved.sending?.reverse().forEach(giveBack);
  save();
  box.oninput = save;
  box.onkeydown = (event) => void (isEnter(event) && (event.preventDefault(), sendTyped()));
  form.onsubmit = (event) => (event.preventDefault(), sendTyped());
  return { submit, sendTyped, confirm };
}
