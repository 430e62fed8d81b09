// Building the page. Strings only ever become text nodes or attribute values, so what agents write stays text.
import { printable } from "./format.js";

const FOCUSABLE = "a[href], button, input, select, textarea, summary";
const shown = new WeakMap();

/** `h("a.chip", {href, onclick}, "text", child)`. Children that are null, undefined or false are left out. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag || "div");
  if (classes.length) element.className = classes.join(" ");
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") for (const property in value) element.style.setProperty(property, value[property]);
    else if (value != null && value !== false) element.setAttribute(name, value === true ? "" : value);
  }
  return fill(element, children);
}

export function fill(element, ...children) {
  const kept = children.flat(Infinity).filter((child) => child != null && child !== false && child !== "");
  element.replaceChildren(...kept.map((child) => (child instanceof Node ? child : printable(String(child)))));
  return element;
}

export function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const name in attributes) element.setAttribute(name, attributes[name]);
  element.append(...children);
  return element;
}

/** Make a container's children match `items`. Only those that changed are made again, and the focus stays put. */
export function sync(container, items, keyOf, render) {
  const before = shown.get(container) ?? new Map();
  const after = new Map();
  let refocus = null;
  for (const item of items) {
    const key = keyOf(item);
    const signature = JSON.stringify(item);
    const old = before.get(key);
    const entry = old && old.signature === signature ? old : { signature, element: render(item) };
    if (old && entry !== old && old.element.contains(document.activeElement)) {
      refocus = focusables(entry.element)[focusables(old.element).indexOf(document.activeElement)];
    }
    after.set(key, entry);
  }
  for (const [key, entry] of before) if (after.get(key) !== entry) entry.element.remove();
  let next = container.firstChild;
  for (const { element } of after.values()) {
    if (element === next) next = next.nextSibling;
    else container.insertBefore(element, next);
  }
  shown.set(container, after);
  refocus?.focus({ preventScroll: true });
}

/** `sync` for one value. */
export function show(container, value, render) {
  sync(container, [value], () => 0, render);
}

function focusables(element) {
  return [element, ...element.querySelectorAll(FOCUSABLE)];
}
