// Tokens coloured by surprisal: the tree of continuations, the alternatives, and a comparison.

import { $, fill, h, legend, percent, shown, when } from "./dom.js";

const FULL_SURPRISE = 10;
const CONTEXT = 3;
const STEPS = { ArrowLeft: -1, ArrowRight: 1 };

const heatOf = (surprisal) => Math.sqrt((surprisal ?? 0) / FULL_SURPRISE);

/** A node of the tree. `at` is where it leaves its parent. */
export function makeNode(continuation, edits, parent = null, at = 0) {
  const { prompt, generated, pieces, finish } = continuation;
  const choices = [...prompt, ...generated];
  const given = parent ? parent.given : prompt.length;
  return { choices, tokens: choices.map((it) => it.token), given, pieces, finish, edits, parent, at, children: [] };
}

function token(choice, pieces, classes, onclick) {
  const { surprisal, text } = choice;
  const odds = surprisal === null ? "" : `, ${percent(Math.exp(-surprisal), 1)}`;
  const title = `${shown(pieces[choice.token])} #${choice.token}${odds}`;
  const heat = heatOf(surprisal);
  const visible = text.replaceAll("\n", "↵") || "…";
  return h(`${onclick ? "button" : "span"}.token${classes}`, { heat, title, onclick }, visible);
}

export function drawTree(root, selection, select, prune) {
  function onkeydown(event) {
    if (!selection || !STEPS[event.key] || event.altKey) return;
    const { node } = selection;
    const index = selection.index + STEPS[event.key];
    event.preventDefault();
    if (index > 0 && index < node.tokens.length) select(node, index);
  }

  function branch(node) {
    const before = node.choices.slice(Math.max(node.at - CONTEXT, 0), node.at);
    const tokens = node.choices.slice(node.at).map((choice, n) => {
      const index = node.at + n;
      const chosen = selection?.node === node && selection.index === index;
      const classes = when(chosen, "chosen") + when(index < node.given && node === root, "given");
      return token(choice, node.pieces, classes, index ? () => select(node, index) : null);
    });
    const line = h(
      "p.tokens",
      {},
      node.at > 0 && h("span.quiet", {}, `…${before.map((it) => it.text).join("").replaceAll("\n", "↵")}`),
      tokens,
      node.finish === "end" && h("span.tag", {}, "end"),
      node.edits.map((label) => h("span.tag", {}, label)),
      node.parent && h("button.link.prune", { label: "Remove this fork", onclick: () => prune(node) }, "✕"),
    );
    return h("li", {}, line, node.children.length > 0 && h("ul", {}, node.children.map(branch)));
  }
  const focused = $("tree").contains(document.activeElement);
  const odds = [0.9, 0.5, 0.1, 0.01, 0.0001].map((it) => [heatOf(-Math.log(it)), `${100 * it}%`]);
  fill($("tree"), h("ul", { onkeydown }, branch(root)), legend("The model gave it", odds));
  if (focused) $("tree").querySelector(".chosen")?.focus();
}

export function drawAlternatives(selection, fork, contrast) {
  if (!selection) return fill($("alternatives"));
  const { node, index } = selection;
  const { alternatives, token: taken, surprisal } = node.choices[index];
  const listed = alternatives.some(([id]) => id === taken) ? [] : [[taken, -surprisal]];
  const rows = [...alternatives, ...listed].map(([id, logprob]) => {
    const piece = shown(node.pieces[id]);
    const choice = h(
      `button.alternative${when(id === taken, "chosen")}`,
      { size: Math.exp(logprob), title: `#${id}`, onclick: () => fork(node, index, id) },
      h("code", {}, piece),
      h("span", {}, percent(Math.exp(logprob), 1)),
    );
    const ask = { label: `Why not ${piece}`, onclick: () => contrast(id) };
    return h("div.choice", {}, choice, id !== taken && h("button.link", ask, "why not?"));
  });
  fill($("alternatives"), h("h2", {}, "Alternatives ", h("small", {}, "click to fork")), rows);
}

export function drawComparison({ plain, edited, edits, parting }, close) {
  const side = (title, { prompt, generated, pieces, finish }) =>
    h(
      "div",
      {},
      h("h3", {}, title),
      h(
        "p.tokens",
        {},
        h("span.quiet", {}, prompt.slice(-24).map((it) => it.text).join("").replaceAll("\n", "↵")),
        generated.map((choice, n) => token(choice, pieces, when(n === parting, "chosen"))),
        finish === "end" && h("span.tag", {}, "end"),
      ),
    );
  const verdict = parting === null ? "the same tokens" : `they part at token ${parting}`;
  const tools = h("span.tools", {}, h("button", { onclick: close }, "Close"));
  const sides = [side("Without edits", plain), side(`With ${edits.join("; ") || "none"}`, edited)];
  fill($("comparison"), h("h2", {}, "Comparison ", h("small", {}, verdict), tools), h("div.sides", {}, sides));
  $("comparison").hidden = false;
}
