// Chinese or English, whichever comes first among the browser's languages.

export const language = navigator.languages.find((tag) => /^(zh|en)\b/i.test(tag))?.match(/^zh/i) ? "zh" : "en";

/** Turn a table of `name: [English, Chinese]` into one of `name: words`. */
export const translated = (table) =>
  Object.fromEntries(Object.entries(table).map(([name, both]) => [name, both[language === "zh" ? 1 : 0]]));

const locale = navigator.languages.find((tag) => tag.startsWith(language)) ?? language;

export const dateAndTime = (time) =>
  new Date(time).toLocaleString(locale, { dateStyle: "medium", timeStyle: "short" });

export const words = translated({
  approve: ["Approve", "批准"],
  approveEdited: ["Approve with changes", "按修改批准"],
  edit: ["Edit", "修改"],
  discard: ["Discard changes", "放弃修改"],
  reject: ["Reject…", "拒绝…"],
  respond: ["Answer instead…", "代为答复…"],
  rejectLabel: ["Reason for rejecting", "拒绝理由"],
  respondLabel: ["Your answer, in place of running it", "你的答复（不执行此操作）"],
  rejectNow: ["Reject", "确认拒绝"],
  respondNow: ["Send answer", "发送答复"],
  back: ["Back", "返回"],
  remember: ["Do not ask again in this chat", "本次对话中不再询问"],
  deadline: [(time) => `Decide by ${time}`, (time) => `请在 ${time} 前处理`],
  before: ["Before: ", "修改前："],
  empty: ["(empty)", "（空）"],
  yes: ["Yes", "是"],
  no: ["No", "否"],
  seesEdit: [(who) => `${who} can read what you change here, word for word.`, (who) => `你在此修改的内容，${who} 可以看到原文。`],
  hearsReason: [(who) => `${who} may be told this, word for word.`, (who) => `${who} 可能会看到这段话的原文。`],
  unsent: ["You had typed:", "你曾输入："],
  sending: ["Sending…", "正在提交…"],
  checkFields: ["Nothing was sent. Check the marked fields.", "尚未提交，请检查标出的字段。"],
  inexact: [
    "This browser would round a long number here. Edit it in a newer one.",
    "当前浏览器会使长数字丢失精度，请换用较新的浏览器修改。",
  ],
});

/** Why a value was refused, by JSON Schema keyword. Each is given the keyword's value. */
export const rules = translated({
  required: [() => "Fill this in.", () => "此项必填。"],
  number: [() => "Enter a number.", () => "请输入数字。"],
  integer: [() => "Enter a whole number.", () => "请输入整数。"],
  json: [() => "This is not valid JSON.", () => "JSON 格式有误。"],
  enum: [() => "Choose one of the options.", () => "请从选项中选择。"],
  pattern: [() => "This is not in the right form.", () => "格式不正确。"],
  minimum: [(n) => `Must be at least ${n}.`, (n) => `不能小于 ${n}。`],
  maximum: [(n) => `Must be at most ${n}.`, (n) => `不能大于 ${n}。`],
  exclusiveMinimum: [(n) => `Must be more than ${n}.`, (n) => `必须大于 ${n}。`],
  exclusiveMaximum: [(n) => `Must be less than ${n}.`, (n) => `必须小于 ${n}。`],
  minLength: [(n) => `Use at least ${n} characters.`, (n) => `至少 ${n} 个字符。`],
  maxLength: [(n) => `Use at most ${n} characters.`, (n) => `最多 ${n} 个字符。`],
});
