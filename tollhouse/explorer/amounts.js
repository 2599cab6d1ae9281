// The process's amounts, as text.

import * as text from "./shared/money.js";

export const credits = (amount) => `${amount.rates ? "up to " : ""}${text.credits(amount.credits)}`;

export const money = (amount) => `${credits(amount)} (${text.pounds(amount.credits)})`;
