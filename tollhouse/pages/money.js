// Credits as people read them. An amount is a whole number or a BigInt, and is never rounded.

const CREDITS_PER_POUND = 1_000_000n;

const grouped = (whole) => whole.toLocaleString("en-GB");

/** As in "1 credit" and "5,000 credits". */
export function credits(amount) {
  const count = BigInt(amount);
  return `${grouped(count)} ${count === 1n || count === -1n ? "credit" : "credits"}`;
}

/** With at least two decimals: 5000 is £0.005. */
export function pounds(amount) {
  const count = BigInt(amount);
  const size = count < 0n ? -count : count;
  const fraction = String(size % CREDITS_PER_POUND).padStart(6, "0");
  const decimals = fraction.replace(/0{1,4}$/, "");
  return `${count < 0n ? "-" : ""}£${grouped(size / CREDITS_PER_POUND)}.${decimals}`;
}

/** As in "5,000 credits (£0.005)". */
export const money = (amount) => `${credits(amount)} (${pounds(amount)})`;
