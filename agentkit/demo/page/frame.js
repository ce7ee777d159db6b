// The parts of the page that do not change: its words, the first screen and the side panel.

import { fill, h } from "./shared/dom.js";
import { language } from "./shared/words.js";
import { actAs } from "./staff.js";
import { $, button } from "./view.js";
import { ideas, words } from "./words.js";

export function drawFrame(send) {
  document.documentElement.lang = language;
  document.title = words.title;
  for (const each of document.querySelectorAll("[data-words]")) each.textContent = words[each.dataset.words];
  Object.assign($("#composer").text, { ariaLabel: words.message, placeholder: words.placeholder });
  const idea = ([label, text, what]) => h("li", {}, button(label, () => send(text)), h("span", {}, what));
  fill($("#ideas"), ideas.map(idea));
  fill($("#people"), actAs());
  $("#more").onclick = () => {
    const isOpen = document.body.classList.toggle("side-open");
    Object.assign($("#more"), { ariaExpanded: isOpen, textContent: isOpen ? words.backToChat : words.more });
  };
}
