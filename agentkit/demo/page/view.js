// What the parts of the page have in common.

import { fill, h } from "./shared/dom.js";
import { toolTitle, words } from "./words.js";

export const $ = (selector) => document.querySelector(selector);

export const button = (label, onclick) => h("button", { type: "button", onclick }, label);

/** The line above the box. `action` is a button, and `detail` is the server's own text. */
export function say(text, action, detail) {
  const more = detail && h("details", {}, h("summary", {}, words.details), detail);
  keepingFocus(() => fill($("#status"), text && h("span", {}, text), action, more));
}

/** What a tool has reported. With nothing, hides it. */
export function showProgress({ tool, done, total } = {}) {
  fill($("#progress"), tool && h("label", {}, words.step(toolTitle(tool), done + 1, total), h("progress", { value: done + 1, max: total })));
}

/** Redraw only the items that changed, so that the rest keep their focus and are not read out again. */
export function list(parent, items, draw) {
  keepingFocus(() => {
    items.forEach((item, position) => {
      const [key, old] = [JSON.stringify(item), parent.children[position]];
      if (old?.key === key) return;
      const element = Object.assign(draw(item), { key });
      old ? old.replaceWith(element) : parent.append(element);
    });
    while (parent.children.length > items.length) parent.lastChild.remove();
  });
}

/** The focus moves only when what had it is gone. */
export function keepingFocus(change, next = () => null) {
  const focused = document.activeElement;
  change();
  if (!focused.isConnected) (next() ?? $("#composer").text).focus({ preventScroll: true });
}

// Follow the end of the chat, unless the reader has scrolled up or is typing in a card.
const scroller = $("#scroller");
let [isFollowing, lastTop] = [true, 0];

export function follow() {
  isFollowing = true;
  scroller.scrollTop = scroller.scrollHeight;
  lastTop = scroller.scrollTop;
}

scroller.onscroll = () => {
  const isAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 8;
  isFollowing = isAtEnd || (isFollowing && scroller.scrollTop >= lastTop);
  lastTop = scroller.scrollTop;
};
const sizes = new ResizeObserver(() => {
  if (isFollowing && $("#welcome").hidden && !document.activeElement.matches(".card :is(input, textarea)")) follow();
});
for (const each of [scroller, ...scroller.children]) sizes.observe(each);
