// Building elements. Children that are strings become text nodes, so nothing is ever markup.

export const $ = (id) => document.getElementById(id);

/** `h("button.cell", {title, onclick, heat}, ...children)`. A heat runs from -1 to 1. */
export function h(spec, { heat, size, label, ...properties } = {}, ...children) {
  const [tag, ...classes] = spec.split(".");
  const element = Object.assign(document.createElement(tag), properties);
  element.classList.add(...classes.filter(Boolean));
  if (heat !== undefined) {
    element.classList.add(heat < 0 ? "cool" : "warm");
    element.style.setProperty("--heat", percent(Math.min(Math.abs(heat) || 0, 1), 1));
  }
  if (size !== undefined) element.style.setProperty("--size", percent(size || 0, 1));
  if (label !== undefined) element.ariaLabel = element.title = label;
  fill(element, ...children);
  return element;
}

export function fill(element, ...children) {
  element.replaceChildren(...children.flat(2).filter((child) => child || child === 0));
}

/** What colours mean: a swatch for each `[heat, text]`. */
export const legend = (title, steps) =>
  h("p.legend.quiet", {}, title, steps.map(([heat, text]) => h("span", { heat }, text)));

/** A class for `h`, if the condition holds. */
export const when = (condition, name) => (condition ? `.${name}` : "");

export const percent = (share, digits = 0) => `${(100 * share).toFixed(digits)}%`;

export const signed = (value) => `${value < 0 ? "−" : "+"}${Math.abs(value).toFixed(2)}`;

const WHITE_SPACE = { " ": "·", "\n": "↵", "\t": "→", "\r": "\\r" };

/** A token's text with its white space made visible. */
export const shown = (piece) => piece.replace(/[ \n\t\r]/g, (it) => WHITE_SPACE[it]);
