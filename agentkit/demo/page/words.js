// The chat page's sections of the table of words.

import { translated } from "./shared/words.js";

export const words = translated("chat");

const ofIdeas = translated("chat_ideas");
/** Each is a label, the message that it sends, and what will happen. */
export const ideas = ["email", "small", "large"].map((name) => [ofIdeas[name], ofIdeas[`${name}Message`], ofIdeas[`${name}Hint`]]);

export const endings = translated("chat_endings");

export const verdicts = translated("chat_verdicts");

export const decided = translated("chat_decided");

export const waits = translated("chat_waits");
export const people = translated("chat_people");
export const roles = translated("chat_roles");

const tools = translated("chat_tools");
const fields = translated("chat_fields");
const known = (table, name) => (Object.hasOwn(table, name) ? table[name] : name); // a model can make names up

export const toolTitle = (name) => known(tools, name);

/** What tells a call from others to the same tool. */
export const subjectOf = (name, { order, yuan, to }) =>
  name === "refund" ? `${order}, ¥${yuan?.toLocaleString("en", { maximumFractionDigits: 6 })}` : name === "send_email" && `${to}`;

/** The schema, with each argument's title in the reader's language. */
export function labelled(args, schema = {}) {
  const titled = (name) => [name, { ...schema.properties?.[name], title: known(fields, name) }];
  return { ...schema, properties: Object.fromEntries(Object.keys({ ...schema.properties, ...args }).map(titled)) };
}
