// Chinese or English, whichever comes first among the browser's languages.

import table from "./table.js"; // agentkit/words.json, which the server sends as a module

export const language = navigator.languages.find((tag) => /^(zh|en)\b/i.test(tag))?.match(/^zh/i) ? "zh" : "en";

const PLACEHOLDER = /\{\w+\}/g;
const listed = (value) => [value].flat().join(table.card.comma[language]);

/** A text with placeholders becomes a function of them, in the order that the English has them. */
function worded({ en, [language]: text }) {
  const names = en.match(PLACEHOLDER);
  return names ? (...values) => text.replace(PLACEHOLDER, (name) => listed(values[names.indexOf(name)])) : text;
}

/** One section of the table, in the reader's language. */
export const translated = (section) =>
  Object.fromEntries(Object.entries(table[section]).map(([name, both]) => [name, worded(both)]));

const locale = navigator.languages.find((tag) => tag.startsWith(language)) ?? language;

export const dateAndTime = (time) =>
  new Date(time).toLocaleString(locale, { dateStyle: "medium", timeStyle: "short" });

export const words = translated("card");

/** Why a value was refused, by JSON Schema keyword. A function is given the keyword's value. */
export const rules = translated("card_rules");
