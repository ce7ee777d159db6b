// The form in which a call's arguments are edited.

import { fill, h } from "./dom.js";
import { fieldsOf, read, shown, textOf, withValue } from "./fields.js";
import { rules, words } from "./words.js";

let lastId = 0;

/** `typed` holds the text of each changed field, and is kept up to date. */
export function editForm(args, schema, typed, onChange) {
  const rows = fieldsOf(args, schema).map((field) => row(field, typed, onChange));
  const element = h("div.form", {}, rows.map((each) => each.element));
  const changes = () => rows.filter(({ field }) => field.key in typed);

  /** Put each error beside its field, and return those that have none. */
  function mark(errors) {
    const isAbout = ({ field }, error) => field.path.every((name, i) => name === error.path[i]);
    for (const each of rows) each.mark(errors.filter((error) => isAbout(each, error)));
    return errors.filter((error) => !rows.some((each) => isAbout(each, error)));
  }

  /** Only what was changed is read back, so the rest stays exactly as it was proposed. */
  function edited() {
    const found = changes().map(({ field }) => ({ path: field.path, ...read(field, typed[field.key]) }));
    return {
      args: found.reduce((all, { path, value }) => withValue(all, path, value), args),
      errors: found.filter((each) => each.rule),
    };
  }

  return { element, mark, edited, changedRows: () => changes().map((each) => each.element) };
}

function row(field, typed, onChange) {
  const id = `field-${++lastId}`;
  const original = textOf(field, field.value);
  const input = control(field, original);
  const before = h("span.before", {}, words.before, h("del", {}, shown(field.value, field.path)));
  const problem = h("span.problem", { id: `${id}-problem` });
  input.id = id;
  input.setAttribute("aria-describedby", problem.id);
  input.value = typed[field.key] ?? original;

  function noteChange() {
    before.hidden = input.value === original.replace(/\r\n?/g, "\n"); // as a textarea has it
    if (before.hidden) delete typed[field.key];
    else typed[field.key] = input.value;
  }

  function mark(errors) {
    fill(problem, errors.map((error) => wording(field, error)).join(" "));
    input.setAttribute("aria-invalid", errors.length > 0);
  }

  input.oninput = () => {
    noteChange();
    mark([]);
    onChange();
  };
  noteChange();
  const hint = field.schema.description && h("span.hint", {}, field.schema.description);
  return { field, mark, element: h("div", {}, h("label", { for: id }, field.label), hint, input, problem, before) };
}

function control({ kind, schema, value, isRequired }, original) {
  if (kind === "number" || kind === "integer") return h("input", { inputmode: "decimal", autocomplete: "off" });
  if (kind !== "choice") {
    return h(`textarea.${kind}`, { rows: Math.min(8, original.split("\n").length), spellcheck: "false" });
  }
  const choices = [value, ...(schema.enum ?? [true, false]), ...(schema.isNullable || !isRequired ? [null] : [])];
  const options = new Map(choices.map((choice) => [textOf({ kind }, choice), shown(choice)]));
  return h("select", {}, [...options].map(([text, label]) => h("option", { value: text }, label)));
}

function wording(field, { path, rule, message }) {
  const inside = path.slice(field.path.length).join(" › ");
  if (inside) return `${inside}: ${message}`;
  const name = rule === "type" ? field.kind : rule;
  const needsValue = typeof rules[name] === "function";
  const isKnown = Object.hasOwn(rules, name) && name !== "json" && (!needsValue || name in field.schema);
  if (message && !isKnown) return message;
  return needsValue ? rules[name](shown(field.schema[name], field.path)) : rules[name];
}
