import { language, translated } from "./words.js";

const list = (names) => names.join(language === "zh" ? "、" : ", ");

export const say = translated({
  title: ["Inbox", "审核台"],
  waiting: ["Waiting", "待审核"],
  unknown: ["To check", "待核实"],
  history: ["History", "历史"],
  caller: [(name, roles) => `${name} (${list(roles)})`, (name, roles) => `${name}（${list(roles)}）`],
  nothingWaits: ["Nothing is waiting for you. New requests appear here.", "暂无待审核事项，新的申请会自动显示。"],
  more: ["Show more", "显示更多"],
  dismiss: ["Dismiss", "收起"],

  asked: [(user, time) => `Asked by ${user} · ${time}`, (user, time) => `申请人 ${user} · ${time}`],
  seats: [(n, all) => `Approvals: ${n} of ${all}`, (n, all) => `批准进度 ${n}/${all}`],
  needs: [(roles) => `Waiting for: ${list(roles)}`, (roles) => `等待：${list(roles)}`],
  leadUp: ["What led to it", "此前的对话"],
  noLeadUp: ["The conversation could not be read.", "无法读取此前的对话。"],
  assistant: ["Assistant", "助手"],
  you: ["You", "你"],
  approve: [(who) => `${who} approved it.`, (who) => `${who}已批准。`],
  edit: [(who) => `${who} changed and approved it.`, (who) => `${who}已修改并批准。`],
  reject: [(who) => `${who} rejected it.`, (who) => `${who}已拒绝。`],
  respond: [(who) => `${who} answered in its place.`, (who) => `${who}已代为答复。`],
  voided: [(what) => `Void since a later edit. It was for ${list(what)}.`, (what) => `因之后的修改而作废。当时批准的是：${list(what)}。`],
  voidedAlone: ["Void since a later edit.", "因之后的修改而作废。"],
  beforeTheEdit: [(text) => `Written before the edit: ${text}`, (text) => `修改前的说明：${text}`],
  running: ["It has started, and has no result yet.", "已开始执行，尚无结果。"],
  toolSaid: ["The tool reported:", "工具返回的错误："],
  foundDone: [(who) => `${who} found that it took effect.`, (who) => `${who}已核实：已生效。`],
  foundNotDone: [(who) => `${who} found that it did not take effect.`, (who) => `${who}已核实：未生效。`],
  tooLate: ["Your decision was not recorded.", "你的决定未被记录。"],
  first: ["Someone else decided first.", "其他人已先行处理。"],
  changed: ["This request has changed since you saw it.", "此申请在你查看后有了变动。"],
  showLatest: ["Decide on it as it is now", "按最新内容审核"],
  expiredNote: ["The deadline passed, and it did not run.", "已超过期限，未执行。"],
  withdrawnNote: ["The request was withdrawn, and it did not run.", "申请已撤回，未执行。"],
  gone: ["This request has been deleted, or is not one that you can see.", "此申请已被删除，或你无权查看。"],

  nothingUnknown: ["There is nothing to check.", "暂无待核实事项。"],
  doubt: [
    "This was started, but nobody knows whether it took effect. Look it up in the outside system.",
    "此操作已开始执行，但不确定是否生效。请到外部系统核实。",
  ],
  key: ["Its reference there: ", "外部系统中的查询号："],
  note: ["Receipt or note (optional)", "凭证或备注（选填）"],
  happened: ["It took effect", "已生效"],
  didNotHappen: ["It did not take effect", "未生效"],
  unknownSince: [(time) => `In doubt since ${time}`, (time) => `自 ${time} 起结果不明`],

  by: ["Reviewer", "审核人"],
  decision: ["Decision", "决定"],
  name: ["Tool", "工具"],
  since: ["From", "开始日期"],
  until: ["To", "结束日期"],
  search: ["Search", "查询"],
  someHidden: [
    "Some matches are not shown, because they are for roles that you do not hold.",
    "部分记录属于你没有的角色，未予显示。",
  ],
  nothingFound: ["Nothing was found.", "没有找到记录。"],
});

export const statuses = translated({
  approved: ["Approved", "已批准"],
  rejected: ["Rejected", "已拒绝"],
  responded: ["Answered", "已答复"],
  expired: ["Expired", "已过期"],
  withdrawn: ["Withdrawn", "已撤回"],
  resolved: ["Checked", "已核实"],
});

/** What the history can be searched for. */
export const decisions = translated({
  "": ["Any", "全部"],
  approve: ["Approval", "批准"],
  edit: ["Edit", "修改"],
  reject: ["Rejection", "拒绝"],
  respond: ["Answer", "答复"],
  resolve: ["Check", "核实"],
});

export const outcomes = translated({
  null: ["It has yet to run.", "等待执行。"],
  ok: ["It has been done.", "已执行。"],
  error: ["It failed.", "执行失败。"],
  unknown: ["Nobody knows yet whether it took effect.", "是否生效尚待核实。"],
  not_run: ["It did not run.", "未执行。"],
  no_effect: ["It had no effect.", "未生效。"],
  passed_on: ["It went on to another review.", "已转入下一项审核。"],
});

/** By HTTP status. */
export const refusals = translated({
  0: [
    "The server is not answering. What you typed is kept, and this page will catch up.",
    "暂时连不上服务器。已输入的内容仍在，恢复后页面会自动更新。",
  ],
  401: ["You are not signed in. Sign in, then come back to this page.", "你尚未登录，请登录后再回到此页面。"],
  403: ["Your account is not allowed to do this. Ask for a reviewer's role.", "你的账号没有相应的审核权限。"],
  409: ["Someone else got there first.", "其他人已先行处理。"],
  413: ["That is too long to send.", "内容过长，无法提交。"],
  422: ["That was refused: ", "未能提交："],
});
