// What happened inside the model: the logit lens, attribution and attention.

import { $, fill, h, legend, percent, shown, signed, when } from "./dom.js";

const REACH = 24;
const LISTED = 8;
const FULL_ENTROPY = 8;

/** Each way to colour the lens: a cell's heat, and what the colours mean. */
const SHADES = {
  probability: {
    heat: ({ share, final }) => (final ? share : -0.45 * share),
    key: () => legend("", [[0.7, "already the final answer"], [-0.35, "another token"], [0, "fainter is less sure"]]),
  },
  entropy: {
    heat: ({ entropy }) => -entropy / FULL_ENTROPY,
    key: () => legend("Entropy in nats", [0, 2, 4, 8].map((it) => [-it / FULL_ENTROPY, String(it)])),
  },
};

/** The columns around `position`, whose prediction is the selected token. */
export function drawLens({ tokens, pieces, layers }, position, select) {
  const positions = [...tokens.keys()].slice(Math.max(position - REACH, 0), position + REACH);
  const mark = (at) => when(at === position, "chosen");
  const shade = SHADES[$("shade").value];

  function cell(layer, at) {
    const best = layer.tokens[at].map((id, n) => [pieces[id], Math.exp(layer.logprobs[at][n])]);
    const neurons = layer.neurons[at]?.map((it, n) => `${it} (${layer.activations[at][n].toFixed(1)})`);
    const title = [
      ...best.map(([piece, share]) => `${shown(piece)}  ${percent(share, 1)}`),
      `entropy ${layer.entropy[at].toFixed(2)} nats`,
      ...(neurons ? [`neurons ${neurons.join(", ")}`] : []),
    ].join("\n");
    const final = layer.tokens[at][0] === layers.at(-1).tokens[at][0];
    const heat = shade.heat({ share: best[0][1], final, entropy: layer.entropy[at] });
    return h(`td${mark(at)}`, { heat, title, onclick: () => select(at + 1) }, shown(best[0][0]));
  }

  const heads = positions.map((at) => h(`th${mark(at)}`, {}, shown(pieces[tokens[at]])));
  const rows = layers.map((it) => h("tr", {}, h("th", {}, it.block), positions.map((at) => cell(it, at))));
  const scroller = h("div.scroll", {}, h("table", {}, h("tr", {}, h("th"), heads), rows.reverse()));
  fill($("lens"), scroller, shade.key());
  // By whole columns, so that none is cut off at the left.
  const step = heads[0].offsetWidth + 1;
  const fitting = Math.floor((scroller.clientWidth - rows[0].firstChild.offsetWidth) / step);
  scroller.scrollLeft = step * (positions.indexOf(position) + Math.min(2, fitting) - fitting);
}

function bar(share, largest, title) {
  const sign = share < 0 ? "against" : "for";
  const length = h(`i.${sign}`, { size: Math.abs(share) / largest / 2 });
  return h("span.bar", { title: `${title} ${signed(share)}` }, length);
}

function describe({ block, rank, probability, experts }) {
  const ran = Object.entries(experts).map(([n, weight]) => `\nexpert ${n} weighs ${weight.toFixed(2)}`);
  return `after block ${block}: rank ${rank}, ${percent(probability, 1)}${ran.join("")}`;
}

export function drawAttribution(explanation, push) {
  const { stages, pieces, token, rival, parts, remainder, difference, neurons } = explanation;
  const largest = Math.max(...stages.flatMap((it) => [Math.abs(it.attention), Math.abs(it.ffn)]));
  const blocks = stages.map((it) =>
    h(
      "div.stage",
      { title: describe(it) },
      h("span.quiet", {}, it.block),
      bar(it.attention, largest, `attention ${it.block}`),
      bar(it.ffn, largest, `FFN ${it.block}`),
      h(`span${when(it.rank > 1, "quiet")}`, {}, it.rank),
    ),
  );
  const titles = h("div.stage.quiet", {}, ["", "attention", "FFN", "rank"].map((it) => h("span", {}, it)));
  const heads = stages
    .flatMap((it) => it.heads.map((head, n) => ({ ...head, name: `head ${it.block}.${n}` })))
    .sort((a, b) => Math.abs(b.share) - Math.abs(a.share));
  const units = neurons.map((it) => ({ ...it, name: `neuron ${it.block}.${it.index}` }));
  const gaze = h("div", { id: "attention" });
  const unit = ({ name, share }, onclick) =>
    h(
      "div.unit",
      {},
      h(onclick ? "button.link" : "span", { onclick }, name),
      bar(share, Math.max(...[heads[0], units[0]].map((it) => Math.abs(it?.share ?? 0))), name),
      h("span", {}, signed(share)),
      h("button.link", { label: `Zero ${name}`, onclick: () => push(name) }, "zero"),
    );
  const totals = Object.entries({ ...parts, remainder }).map(([name, it]) => `${name} ${signed(it)}`);
  const key = legend("", [[0.7, `for ${shown(pieces[token])}`], [-0.7, `for ${shown(pieces[rival])}`]]);
  const code = (id) => h("code", {}, shown(pieces[id]));
  fill(
    $("attribution"),
    h("h2", {}, "Why ", code(token), " and not ", code(rival), h("small", {}, `${signed(difference)} logits`)),
    h(
      "div.sides",
      {},
      h("div", {}, titles, blocks.reverse()),
      h(
        "div",
        {},
        h("h3", {}, "Heads"),
        heads.slice(0, LISTED).map((it) => unit(it, () => drawAttention(gaze, explanation, heads, it))),
        gaze,
        units.length > 0 && h("h3", {}, "Neurons"),
        units.slice(0, LISTED).map((it) => unit(it)),
      ),
    ),
    h("div.line.totals", {}, key, totals.map((it) => h("small", {}, it))),
  );
  drawAttention(gaze, explanation, heads, heads.find((it) => it.attention.length));
}

function drawAttention(place, explanation, heads, head) {
  if (!head) return;
  const { tokens, pieces } = explanation;
  const onchange = (event) => drawAttention(place, explanation, heads, heads[event.target.value]);
  const options = heads.map((it, n) => h("option", { value: n, selected: it === head }, it.name));
  const weights = head.attention.map((heat, at) =>
    h("span.token", { heat, title: percent(heat, 1) }, pieces[tokens[at]].replaceAll("\n", "↵")),
  );
  fill(
    place,
    h("h3", {}, "Attention of ", h("select", { label: "Head", onchange }, options)),
    h("p.tokens", {}, weights.length ? weights : "This head is recurrent, and has no weights."),
  );
  const strongest = weights[head.attention.indexOf(Math.max(...head.attention))];
  if (strongest) place.lastChild.scrollTop = strongest.offsetTop - place.lastChild.clientHeight / 2;
}
