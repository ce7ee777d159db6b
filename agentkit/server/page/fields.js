// A call's arguments as labelled fields: what they are, how they read, and what typed text means.

import { h, parseJson, printable } from "./dom.js";
import { words } from "./words.js";

const isObject = (value) => value?.constructor === Object;
const own = (object, name) => (isObject(object) && Object.hasOwn(object, name) ? object[name] : undefined);
export const valueAt = (args, path) => path.reduce(own, args);
export const isSame = (one, other) => JSON.stringify(one) === JSON.stringify(other);

/** One field for each argument, given or not. A nested model has one for each of its parts. */
export function fieldsOf(args, schema, root = schema, parent = { path: [] }) {
  const { properties = {}, required = [] } = schema ?? {};
  return [...new Set([...Object.keys(properties), ...Object.keys(args)])].flatMap((name) => {
    const part = resolved(own(properties, name), root);
    const value = own(args, name);
    const title = printable(part.title ?? name);
    const path = [...parent.path, name];
    const label = parent.label ? `${parent.label} › ${title}` : title;
    if (isObject(value) && part.properties) return fieldsOf(value, part, root, { path, label });
    const kind = kindOf(part, value);
    return { key: JSON.stringify(path), path, label, value, kind, schema: part, isRequired: required.includes(name) };
  });
}

/** Follow a reference, and look through "this or null". */
function resolved(schema, root) {
  if (!isObject(schema)) return {};
  const forms = schema.anyOf ?? schema.allOf ?? [schema.type].flat().map((type) => ({ type }));
  const others = forms.filter((form) => form.type !== "null");
  const merged = { ...(others.length === 1 ? others[0] : {}), ...schema, isNullable: others.length < forms.length };
  if (Array.isArray(merged.type)) merged.type = others.length === 1 ? others[0].type : undefined;
  const target = merged.$ref && valueAt(root, merged.$ref.split("/").slice(1));
  return { ...target, title: undefined, ...JSON.parse(JSON.stringify(merged)) }; // a target's title names its class
}

function kindOf(schema, value) {
  const type = schema.type ?? typeof value;
  if (schema.enum || type === "boolean") return "choice";
  return ["string", "number", "integer"].includes(type) ? type : "json";
}

export function textOf({ kind }, value) {
  if (value == null) return "";
  return kind === "string" && typeof value === "string" ? value : JSON.stringify(value, null, 2);
}

/** `{value}`, or `{rule}` if the text breaks one. An undefined value leaves the argument out. */
export function read({ kind, schema, isRequired }, text) {
  if (!text.trim()) {
    if (schema.isNullable) return { value: null };
    return isRequired ? { rule: "required" } : { value: kind === "string" ? text : undefined };
  }
  if (kind === "string") return { value: text };
  const isNumber = kind === "number" || kind === "integer";
  try {
    const value = parseJson(isNumber ? asJsonNumber(text) : text);
    const fits = kind === "integer" ? Number.isInteger(value) : Number.isFinite(value);
    return !isNumber || fits || JSON.isRawJSON?.(value) ? { value } : { rule: kind };
  } catch {
    return { rule: isNumber ? kind : "json" };
  }
}

/** A comma counts only between thousands: "1,5" may mean one and a half, so it is refused. */
function asJsonNumber(typed) {
  // A Chinese input method types full-width digits, and a full stop for the point.
  const text = typed.normalize("NFKC").replace("。", ".").trim();
  const [, sign, whole, fraction] = text.match(/^([+-]?)(?=\.?\d)([1-9]\d{0,2}(?:[, ]\d{3})+|\d*)(?:\.(\d*))?$/) ?? [];
  if (whole === undefined) return text;
  return `${sign.replace("+", "")}${BigInt(whole.replace(/\D/g, ""))}${fraction ? `.${fraction}` : ""}`;
}

export function withValue(args, [name, ...rest], value) {
  return { ...args, [name]: rest.length ? withValue(args[name], rest, value) : value };
}

// A number that names something, such as an order or a year, is read without separators.
const NAMES_SOMETHING = /((^|[_\W])(id|no|number|order|invoice|ticket|account|card|code|pin|sku|phone|zip|port|year)|号|码|年份?)$/i;

export function shown(value, path = []) {
  if (typeof value === "number" && !NAMES_SOMETHING.test(path.at(-1)?.replace(/(?<=[a-z])(?=[A-Z])/g, "_"))) {
    return String(value).replace(/^-?\d+/, (whole) => whole.replace(/\B(?=(\d{3})+$)/g, ","));
  }
  if (value == null || value === "") return words.empty;
  if (typeof value === "boolean") return value ? words.yes : words.no;
  return printable(typeof value === "string" ? value : JSON.stringify(value, null, 2));
}

/** The arguments to read. Any that differs from `before` also shows what it was. */
export function fieldList(args, schema, before = args) {
  const rows = fieldsOf(args, schema).map(({ label, value, path }) => {
    const old = valueAt(before, path);
    if (value === undefined && old === undefined) return null;
    const was = !isSame(old, value) && h("span.before", {}, words.before, h("del", {}, shown(old, path)));
    return h("div", {}, h("dt", {}, label), h("dd", {}, h("span.value", {}, shown(value, path)), was));
  });
  return h("dl.fields", {}, rows);
}
