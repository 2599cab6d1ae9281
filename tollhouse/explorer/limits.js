// A schema's limits, in words.

import { Raw } from "./json.js";

const stated = (shape, keyword) => shape.get(keyword) instanceof Raw && shape.get(keyword).text;

function range(shape, lowest, highest, unit = "") {
  const [least, most] = [stated(shape, lowest), stated(shape, highest)];
  const units = unit && ` ${unit}${(most || least) === "1" ? "" : "s"}`;
  if (least && most) return (least === most ? `exactly ${most}` : `${least} to ${most}`) + units;
  return (least && `at least ${least}${units}`) || (most && `at most ${most}${units}`);
}

export function limits(shape) {
  const number = (words, keyword) => stated(shape, keyword) && `${words} ${stated(shape, keyword)}`;
  const format = shape.text("format");
  return [
    number("above", "exclusiveMinimum"),
    range(shape, "minimum", "maximum"),
    number("below", "exclusiveMaximum"),
    number("a multiple of", "multipleOf"),
    range(shape, "minLength", "maxLength", "character"),
    shape.text("pattern") && `matching ${shape.text("pattern")}`,
    format !== "binary" && format,
    range(shape, "minItems", "maxItems", "item"),
    shape.get("uniqueItems") === true && "no repeats",
    range(shape, "minProperties", "maxProperties", "member"),
  ].filter(Boolean);
}
