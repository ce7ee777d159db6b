// A list that keeps up with the server. New items go at the end, and none leaves until it is
// dismissed, so that nothing moves under a finger and nothing typed is thrown away.

import { h } from "./dom.js";
import { PAGE, firstOf } from "./inbox-api.js";
import { say } from "./inbox-words.js";

/**
 * `entryFor(item, dismissButton)` makes an `{element, update(item)}`. It may be async, and so may
 * `update`, which gets no item once the list has none under that key. The items of a second
 * query, `alsoListed`, are shown and not counted.
 */
export function liveList({ path, alsoListed, keyOf, entryFor, emptyText }) {
  const entries = new Map();
  const cards = h("div.cards");
  const empty = h("p.empty", { hidden: true }, emptyText);
  const more = h("button.more", { hidden: true, onclick: () => ((wanted += PAGE), refresh().catch(() => {})) }, say.more);
  const element = h("div", { tabindex: -1 }, cards, empty, more);
  let wanted = PAGE;
  let queue = Promise.resolve();

  function dismissButton(key) {
    function onclick() {
      const card = entries.get(key).element;
      (card.nextElementSibling ?? element).focus();
      card.remove();
      entries.delete(key);
      empty.hidden = entries.size > 0;
    }
    return h("button.dismiss", { onclick }, say.dismiss);
  }

  async function add(items) {
    const made = await Promise.all(items.map((item) => entryFor(item, dismissButton(keyOf(item)))));
    made.forEach((entry, i) => {
      entry.element.tabIndex = -1;
      entries.set(keyOf(items[i]), entry);
      cards.append(entry.element);
    });
  }

  async function catchUp() {
    const { items, hasMore } = await firstOf(path, wanted);
    const also = alsoListed ? await firstOf(path, wanted, alsoListed) : { items: [] };
    const listed = new Map([...items, ...also.items].map((item) => [keyOf(item), item]));
    await Promise.all([...entries].map(([key, entry]) => entry.update(listed.get(key))));
    await add([...listed.values()].filter((item) => !entries.has(keyOf(item))));
    more.hidden = !hasMore && !also.hasMore;
    empty.hidden = entries.size > 0;
    return `${items.length || ""}${hasMore ? "+" : ""}`;
  }

  /** One at a time, or an item could be added twice. Returns the count for a badge. */
  const refresh = () => (queue = queue.then(catchUp, catchUp));
  return { element, add, refresh };
}
