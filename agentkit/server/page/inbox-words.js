import { translated } from "./words.js";

export const say = translated("inbox");

export const statuses = translated("inbox_statuses");

/** What the history can be searched for. */
export const decisions = translated("inbox_decisions");

export const outcomes = translated("inbox_outcomes");

/** By HTTP status. */
export const refusals = translated("inbox_refusals");
