// Values as text.

const CONTROLS = /[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;
const LONG_INTEGER = /[:,[]\s*-?\d{16}/;
const CLOCK = new Intl.DateTimeFormat("en-GB", { timeStyle: "medium" });
const DAY = new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric" });

/** Characters that are invisible, or that would reorder the text around them, are written as escapes. */
export const printable = (text) => text.replace(CONTROLS, (c) => `\\u${c.charCodeAt(0).toString(16).padStart(4, "0")}`);

/** `JSON.parse` would round a 64-bit id. Where the browser can, such numbers are kept as they were written. */
export function parseJson(text) {
  if (!JSON.rawJSON || !LONG_INTEGER.test(text)) return JSON.parse(text);
  const keep = (key, value, { source }) =>
    typeof value === "number" && Math.abs(value) > Number.MAX_SAFE_INTEGER ? JSON.rawJSON(source) : value;
  return JSON.parse(text, keep);
}

// Through an array, since a slice would keep the whole of a huge string alive.
export const shortened = (text, most) => (text.length <= most ? text : [...text.slice(0, most - 1), "…"].join(""));
export const asText = (value) => (typeof value === "string" ? value : (JSON.stringify(value) ?? ""));
export const preview = (value, most = 240) => shortened(asText(value), most);
export const number = (value) => value.toLocaleString("en");
export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;

/** The start of a value as indented JSON. The whole of a deeply nested one would be hundreds of times its size. */
export function indented(value, most) {
  let text = "";
  function write(item, margin) {
    if (item === null || typeof item !== "object" || JSON.isRawJSON?.(item)) {
      text += JSON.stringify(item) ?? "";
      return;
    }
    const isList = Array.isArray(item);
    let separator = "";
    text += isList ? "[" : "{";
    for (const key of isList ? item.keys() : Object.keys(item)) {
      if (text.length > most) return;
      text += `${separator}${margin}  ${isList ? "" : `${JSON.stringify(key)}: `}`;
      write(item[key], `${margin}  `);
      separator = ",";
    }
    text += `${separator && margin}${isList ? "]" : "}"}`;
  }
  write(value, "\n");
  return shortened(text, most);
}

export function moment(time) {
  const date = new Date(time);
  if (Number.isNaN(date.getTime())) return "";
  const today = date.toDateString() === new Date().toDateString();
  return today ? CLOCK.format(date) : `${DAY.format(date)}, ${CLOCK.format(date)}`;
}

export function size(bytes) {
  const step = Math.min(3, Math.floor(Math.log10(Math.max(bytes, 1)) / 3));
  return `${(bytes / 1000 ** step).toFixed(step ? 1 : 0)} ${["B", "kB", "MB", "GB"][step]}`;
}

export function duration(ms) {
  if (ms < 1000) return `${ms} ms`;
  return ms < 120_000 ? `${(ms / 1000).toFixed(1)} s` : `${Math.round(ms / 60_000)} min`;
}

/** A hue that a name always has. */
export function hue(name) {
  let hash = 7;
  for (const character of name) hash = (hash * 31 + character.codePointAt(0)) % 9973;
  return (hash * 137) % 360;
}
