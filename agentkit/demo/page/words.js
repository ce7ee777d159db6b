// All that the chat page says, in English and in Chinese.

import { translated } from "./shared/words.js";

export const words = translated({
  title: ["agentkit demo", "agentkit 演示"],
  newChat: ["New chat", "新对话"],
  more: ["More", "更多"],
  backToChat: ["Back", "返回"],
  welcome: ["An assistant that asks before it acts", "先问再做的助手"],
  pretend: ["Try one of these. Nothing real is sent or paid.", "任选一项试试。不会真的发邮件或退款。"],
  message: ["Message", "消息"],
  placeholder: ["Write to the assistant", "给助手发消息"],
  send: ["Send", "发送"],
  people: ["People", "角色"],
  youAre: ["Here you are the customer. Each inbox opens in a tab of its own.", "在这里你是顾客。审核人的待办会在新标签页打开。"],
  actAs: [(name, role) => `Act as ${name} (${role})`, (name, role) => `扮演${name}（${role}）`],
  chats: ["Your chats", "我的对话"],
  notes: ["Notes, pinned by a browser tool", "便签（由浏览器工具贴上）"],
  audit: ["Audit trail", "审计记录"],
  modelCall: ["The assistant's turn", "助手回复"],
  details: ["Details", "详情"],

  working: ["Working…", "处理中…"],
  step: [(what, n, all) => `${what}: step ${n} of ${all}`, (what, n, all) => `${what}：第 ${n} 步，共 ${all} 步`],
  offline: ["The server cannot be reached. This page keeps trying.", "连不上服务器，正在自动重连。"],
  notSent: ["Your message did not get through. It is back in the box.", "消息没有送达，已放回输入框。"],
  failed: ["The assistant could not finish.", "助手没能完成这一步。"],
  refused: ["The model's service refused that. Try other words.", "模型服务拒绝了这条内容，请换个说法。"],
  tryAgain: ["Try again", "重试"],

  allow: [(what) => `${what}?`, (what) => `要${what}吗？`],
  yoursToDecide: ["It happens only if you approve.", "你批准后才会执行。"],
  yourTurn: ["Waiting for your decision.", "等你决定。"],
  decideFirst: ["Not sent yet: a message cannot approve anything. Decide on the card first.", "消息还没发出：打字不能代替批准，请先在卡片上决定。"],
  cancelAndSend: [(n) => `Cancel ${n > 1 ? `all ${n} requests` : "the request"} and send`, (n) => `取消${n > 1 ? `全部 ${n} 项` : "该"}操作并发送`],
  invalid: [(why) => `Nothing was done. ${why}`, (why) => `未执行。${why}`],
  unconfirmed: ["The connection broke, so this is not confirmed. It is safe to try again.", "连接中断，尚未确认。可以放心重试。"],
  overtaken: ["This had been settled elsewhere, so your answer was not used.", "这一项已在别处处理，你的决定没有生效。"],
  closed: [(what) => `${what} · No longer open`, (what) => `${what} · 已结束`],
  keptDraft: ["The chat shows what came of it. What you typed here was not used.", "结果见对话。你在这里填写的内容没有提交。"],
  dismiss: ["Close", "关闭"],
  doneEdited: ["Done, with changes", "已按修改完成"],
  yourReason: ["Your reason: ", "你的理由："],

  open: [(seats) => `Waiting for ${seats.join(" and ")}`, (seats) => `等待${seats.join("和")}审核`],
  unknown: [() => "Staff have to check whether it happened", () => "等待工作人员核实是否已执行"],
  keepChatting: ["You can keep chatting. The outcome will appear here.", "你可以继续聊，结果会自动出现在这里。"],
  onItsWay: ["The outcome is on its way.", "结果马上就到。"],
  afterYou: ["This goes on once you have decided on the card below.", "你先在下方卡片上做出决定，这一项才会继续。"],
  afterStaff: ["This goes on once staff have decided your other request.", "等你的另一项申请审核完，这一项才会继续。"],
  changedByStaff: ["Staff have changed it. This is what you asked for:", "工作人员已修改。以下是你原来的申请："],
  withdraw: ["Withdraw…", "撤回…"],
  withdrawing: ["Withdraw this request?", "撤回这项申请？"],
  withdrawNow: ["Yes, withdraw", "确认撤回"],
  keep: ["Keep waiting", "继续等待"],
  withdrawn: ["Withdrawn. It will not be carried out.", "已撤回，不会执行。"],
  tooLate: ["Too late to withdraw: it had already been settled. The chat shows what came of it.", "来不及撤回了：这一项已经处理，结果见对话。"],
  busy: ["Not withdrawn yet: the chat is busy. This page keeps trying.", "尚未撤回：对话正忙，正在自动重试。"],
  notWithdrawn: ["The withdrawal is not confirmed. If the request is still shown, try again.", "撤回尚未确认。如果申请还在，请重试。"],
});

/** Each is a label, the message that it sends, and what will happen. */
export const ideas = translated({
  email: [
    ["Write an email", "Look up Zhang San's order, pin a note, change the color, and email him that it has shipped.", "Two tools run in this page. The email waits for you to approve, edit or reject it."],
    ["发一封邮件", "查一下张三的订单，记到便签上，换个主题色，再发邮件告诉他已经发货。", "两个工具在本页运行；邮件要等你批准、修改或拒绝。"],
  ],
  small: [
    ["Ask for ¥80 back", "Please refund 80 yuan on order A-1024. The box was damaged.", "It goes to staff. Act as Li to decide it, and watch this page learn the outcome."],
    ["申请退款 80 元", "订单 A-1024 包装破损，请退款 80 元。", "交给客服审核。扮演小李来处理，本页会自动得知结果。"],
  ],
  large: [
    ["Ask for ¥8,000 back", "Please refund 8000 yuan on order A-1024. It does not work.", "Over ¥5,000 it takes two people: Li and the manager, Wang."],
    ["申请退款 8000 元", "订单 A-1024 无法使用，请退款 8000 元。", "超过 5000 元要两个人批准：小李和主管老王。"],
  ],
});

export const endings = translated({
  ok: ["Done", "已完成"],
  error: ["Did not go through", "没有成功"],
  unknown: ["Not known whether it happened", "无法确定是否已执行"],
  in_review: ["Passed to staff", "已提交审核"],
  rejected: ["Rejected", "已拒绝"],
  responded: ["Answered by staff instead", "已由工作人员答复"],
  expired: ["Not decided in time", "已过期"],
  cancelled: ["Cancelled", "已取消"],
  denied: ["Not allowed", "不允许执行"],
  refused: ["Not possible just now", "暂时无法执行"],
});

export const verdicts = translated({
  approved: ["Approved", "已批准"],
  rejected: ["Rejected", "已拒绝"],
  responded: ["Answered by staff instead", "已由工作人员答复"],
  expired: ["Not decided in time", "已过期"],
  withdrawn: ["Withdrawn", "已撤回"],
  lost: ["Cancelled", "已取消"],
  resolved: ["Checked by staff", "工作人员已核实"],
});

export const decided = translated({
  approve: [(who) => `approved by ${who}`, (who) => `${who}批准`],
  edit: [(who) => `edited by ${who}`, (who) => `${who}修改`],
  reject: [(who) => `rejected by ${who}`, (who) => `${who}拒绝`],
  resolve: [(who) => `checked by ${who}`, (who) => `${who}核实`],
});

export const waits = translated({ you: ["Waits for you", "等你决定"], staff: ["With staff", "审核中"], news: ["Has news", "有结果了"], draft: ["Draft", "草稿"] });
export const people = translated({ customer: ["you", "你"], li: ["Li", "小李"], wang: ["Wang", "老王"] });
export const roles = translated({ staff: ["staff", "客服"], manager: ["manager", "主管"] });

const tools = translated({
  search_customer: ["Look up a customer", "查询客户"],
  pin_note: ["Pin a note", "贴便签"],
  set_accent_color: ["Change the color", "换主题色"],
  send_email: ["Send an email", "发送邮件"],
  refund: ["Refund", "退款"],
});
const fields = translated({
  name: ["Name", "姓名"],
  email: ["Email", "邮箱"],
  status: ["Status", "状态"],
  text: ["Text", "内容"],
  color: ["Color", "颜色"],
  to: ["To", "收件人"],
  subject: ["Subject", "主题"],
  body: ["Body", "正文"],
  order: ["Order", "订单"],
  yuan: ["Amount (¥)", "金额（元）"],
  reason: ["Reason", "原因"],
});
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
