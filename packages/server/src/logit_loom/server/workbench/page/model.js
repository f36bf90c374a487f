// The map of the model, which shows sweeps and takes edits, and the stack of those edits.

import { $, fill, h, legend, when } from "./dom.js";

const GROUPS = 12;
const RANKED = 5;
const ACROSS = 36;

/** How many neurons share a cell. */
export const groupSize = (model) =>
  Math.ceil(Math.max(1, ...model.blocks.map((it) => it.neuron ?? 0)) / GROUPS);

/** `sweeps` holds the latest of each unit. A cell is known by the spelling of its edit. */
export function drawMap(model, stack, sweeps, toggle) {
  const units = unitsOf(model);
  const widest = Math.min(Math.floor(ACROSS / units.length), 16);
  const measured = new Map();
  for (const { entries } of Object.values(sweeps)) {
    for (const it of entries) measured.set(it.edit, { ...it, heat: Math.sqrt(it.kl / entries[0].kl) });
  }

  function cell(unit, block, first, last) {
    const which = unit === "skip" ? "" : `.${first}${last > first ? `-${last}` : ""}`;
    const edit = `${unit} ${block}${which}`;
    const inside = (index) => first <= index && index <= last;
    const edited = stack.touched.some(
      (it) => it.unit === unit && it.block === block && (it.indices?.some(inside) ?? true),
    );
    const found = measured.get(edit);
    const figures = found ? `: KL ${found.kl.toPrecision(3)}, perplexity ${found.perplexity.toPrecision(4)}` : "";
    const properties = { label: edit + figures, heat: found?.heat ?? 0, onclick: () => toggle(edit) };
    return h(`button.cell${when(edited, "edited")}`, properties, unit === "skip" && String(block));
  }

  /** Many heads or experts take several lines, so that the map never outgrows its column. */
  function across(unit) {
    const most = Math.max(...model.blocks.map((it) => it[unit] ?? 0));
    const count = unit === "neuron" ? Math.ceil(most / groupSize(model)) : most;
    return Math.ceil(count / Math.ceil(count / widest));
  }

  function cells(unit, block) {
    const count = model.blocks[block][unit] ?? 0;
    const step = unit === "neuron" ? groupSize(model) : 1;
    const firsts = Array.from({ length: Math.ceil(count / step) }, (_, n) => n * step);
    const grid = h("div.cells", {}, firsts.map((first) => cell(unit, block, first, Math.min(first + step, count) - 1)));
    grid.style.setProperty("--across", across(unit));
    return h("td", {}, grid);
  }

  const rows = model.blocks.map((_, block) =>
    h("tr", {}, h("th", {}, cell("skip", block, 0, 0)), units.map((unit) => cells(unit, block))),
  );
  const titles = ["block", ...units.map((it) => `${it}s`)].map((it) => h("th.quiet", {}, it));
  const key = measured.size > 0 && legend("Taking it away moves the prediction", [[0.1, "little"], [0.9, "most"]]);
  const tallest = Math.max(...model.blocks.flatMap((it) => [it.head ?? 0, it.expert ?? 0]));
  fill($("map"), h(`table${when(tallest > widest, "stacked")}`, {}, h("tr", {}, titles), rows.reverse()), key);
}

export const unitsOf = (model) =>
  ["head", "neuron", "expert"].filter((unit) => model.blocks.some((it) => it[unit]));

export function drawRanking(sweep, stale, toggle) {
  if (!sweep) return fill($("ranking"));
  const rows = sweep.entries.slice(0, RANKED).map(({ edit, kl, perplexity }) =>
    h(
      "button.alternative",
      { size: kl / sweep.entries[0].kl, onclick: () => toggle(edit) },
      h("code", {}, edit),
      h("span", {}, `KL ${kl.toFixed(3)} · perplexity ${perplexity.toPrecision(3)}`),
    ),
  );
  const title = `Most missed, from a perplexity of ${sweep.perplexity.toPrecision(3)}`;
  fill($("ranking"), h("h3", {}, title), rows, stale && h("p.quiet", {}, "The edits have changed since this sweep."));
}

export function drawStack({ entries, undo, redo, vectors }, change) {
  function slider({ label, strength }, index) {
    const reach = Math.max(4, Math.ceil(Math.abs(strength)));
    const output = h("output", {}, strength.toFixed(2));
    const input = h("input", {
      type: "range",
      min: -reach,
      max: reach,
      step: 0.05,
      value: strength,
      label: `Strength of ${label}`,
      oninput: () => (output.value = input.valueAsNumber.toFixed(2)),
      onchange: () => change({ do: "strength", index, strength: input.valueAsNumber }),
    });
    return h("div.line", {}, input, output);
  }

  const rows = entries.map((entry, index) => {
    const onchange = () => change({ do: "switch", index, on: !entry.on });
    const box = h("input", { type: "checkbox", checked: entry.on, onchange });
    const remove = { label: `Remove ${entry.label}`, onclick: () => change({ do: "remove", index }) };
    return h(
      `li${when(!entry.on, "quiet")}`,
      {},
      h("div.line", {}, h("label", {}, box, h("code", {}, entry.label)), h("button.link", remove, "✕")),
      entry.strength !== null && slider(entry, index),
    );
  });
  const focused = [...$("stack").querySelectorAll("input")].indexOf(document.activeElement);
  fill($("stack"), rows);
  $("stack").querySelectorAll("input")[focused]?.focus();
  $("baking").hidden = !entries.length;
  $("undo").disabled = !undo;
  $("redo").disabled = !redo;

  const offer = (edit) => h("button", { onclick: () => change({ do: "push", edit }) }, edit);
  const offers = Object.entries(vectors).map(([name, directions]) =>
    h("div.line", {}, offer(`add ${name}`), directions === 1 && offer(`project ${name}`)),
  );
  fill($("vectors"), offers);
}
