// The page's state, and what each action does to it.

import { amend, cancel, readState, run } from "./api.js";
import { $, fill, h } from "./dom.js";
import { drawAttribution, drawLens } from "./insides.js";
import { drawMap, drawRanking, drawStack, groupSize, unitsOf } from "./model.js";
import { drawAlternatives, drawComparison, drawTree, makeNode } from "./text.js";

let { model, stack } = await readState();
let root = null;
let selection = null; // {node, index, against}: the token that is being explained.
let traced = null; // {node, trace}, under the edits as they are.
let sweeps = {}; // By unit, the latest last. Each has the `edits` that it ran under.

/** An event handler that shows its failure. A cancelled job is none. */
const action = (work) => async (...given) => {
  if (given[0] instanceof SubmitEvent) given[0].preventDefault();
  $("error").hidden = true;
  try {
    await work(...given);
  } catch (error) {
    if (error.name === "AbortError") return;
    $("error").textContent = error.message;
    $("error").hidden = false;
  }
};

const typed = () => ({ prompt: $("prompt").value, chat: $("chat").checked });

const options = () => ({
  max_tokens: $("tokens").valueAsNumber,
  temperature: $("temperature").valueAsNumber,
  seed: $("seed").value ? $("seed").valueAsNumber : null,
});

const activeEdits = () =>
  stack.entries
    .filter((it) => it.on)
    .map(({ label, strength }) => ((strength ?? 1) === 1 ? label : `${label} × ${strength}`));

const generate = action(async () => {
  const edits = activeEdits();
  root = makeNode(await run({ do: "generate", ...typed(), ...options() }), edits);
  forgetSweeps();
  await select(root, Math.min(root.given, root.tokens.length - 1));
});

const fork = action(async (parent, at, token) => {
  const edits = activeEdits();
  const prompt = [...parent.tokens.slice(0, at), token];
  const node = makeNode(await run({ do: "generate", prompt, ...options() }), edits, parent, at);
  parent.children.push(node);
  await select(node, at);
});

const prune = (node) => {
  node.parent.children = node.parent.children.filter((it) => it !== node);
  select(node.parent, Math.min(node.at, node.parent.tokens.length - 1));
};

const select = action(async (node, index, against = null) => {
  while (index < node.at) node = node.parent; // A fork shows only the tokens from its own on.
  if (selection?.node !== node || selection.index !== index) {
    if ($("last").checked) cancel("sweep"); // It would be drawn as if it were of this token.
    forgetSweeps((it) => it.last);
  }
  selection = index > 0 ? { node, index, against } : null;
  drawTree(root, selection, select, prune);
  drawAlternatives(selection, fork, (rival) => select(node, index, rival));
  await look();
});

/** Explain the selected token. The two views fail apart, since a model may have only one. */
async function look() {
  $("insides").hidden = !selection;
  if (!selection) return cancel("trace", "explain");
  const { node, index, against } = selection;
  const panel = async (id, draw) => {
    $(id).ariaBusy = "true";
    try {
      await draw();
    } catch (error) {
      if (error.name === "AbortError") return;
      fill($(id), h("p.quiet", {}, error.message));
    }
    $(id).ariaBusy = "false";
  };
  await Promise.all([
    panel("attribution", async () => {
      const request = { do: "explain", prompt: node.tokens.slice(0, index), token: node.tokens[index], against };
      drawAttribution(await run(request), (edit) => change({ do: "push", edit }));
    }),
    panel("lens", async () => {
      cancel("trace");
      if (traced?.node !== node) {
        traced = { node, trace: await run({ do: "trace", prompt: node.tokens.slice(0, -1) }) };
      }
      showLens();
    }),
  ]);
}

const showLens = () => drawLens(traced.trace, selection.index - 1, (at) => select(selection.node, at));

const compare = action(async () => {
  if (!$("ask").reportValidity()) return;
  const close = () => ($("comparison").hidden = true);
  drawComparison(await run({ do: "compare", ...typed(), ...options() }), close);
});

const sweep = action(async (unit) => {
  const last = $("last").checked;
  const { node, index } = selection ?? {};
  const text = node ? { prompt: last ? node.tokens.slice(0, index) : node.tokens } : typed();
  const edits = activeEdits().join();
  const found = await run({ do: "sweep", unit, last, group: groupSize(model), ...text });
  delete sweeps[unit];
  sweeps[unit] = { ...found, edits };
  drawSweeps();
});

function drawSweeps() {
  const latest = Object.values(sweeps).at(-1);
  drawMap(model, stack, sweeps, toggle);
  drawRanking(latest, latest?.edits !== activeEdits().join(), toggle);
}

function forgetSweeps(stale = () => true) {
  sweeps = Object.fromEntries(Object.entries(sweeps).filter(([, it]) => !stale(it)));
  drawSweeps();
}

const change = action(async (request, accepted = () => {}) => {
  try {
    ({ stack } = await amend(request));
  } finally {
    drawEdits();
  }
  accepted();
  traced = null;
  await Promise.all([$("comparison").hidden || compare(), look()]);
});

function toggle(edit) {
  const index = stack.entries.findIndex((it) => `${it.label} `.startsWith(`${edit} `));
  const factor = edit.startsWith("skip") || !$("factor").valueAsNumber ? "" : ` ${$("factor").value}`;
  change(index < 0 ? { do: "push", edit: edit + factor } : { do: "remove", index });
}

function drawEdits() {
  drawStack(stack, change);
  drawSweeps();
}

$("ask").onsubmit = generate;
$("prompt").onkeydown = (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) $("ask").requestSubmit();
};
for (const example of $("examples").querySelectorAll("button")) {
  example.onclick = () => {
    $("prompt").value = example.textContent;
    $("ask").requestSubmit();
  };
}
$("shade").onchange = () => traced && selection && showLens();
$("compare").onclick = compare;
$("cancel").onclick = () => cancel();
$("error").onclick = () => ($("error").hidden = true);
$("undo").onclick = () => change({ do: "undo" });
$("redo").onclick = () => change({ do: "redo" });
$("open").onclick = () => $("file").click();
$("file").onchange = action(async () => {
  const snapshot = await $("file").files[0].text();
  $("file").value = "";
  await change({ do: "restore", snapshot });
});
$("spell").onsubmit = action(() => change({ do: "push", edit: $("edit").value }, () => $("spell").reset()));
$("train").onsubmit = action(async () => {
  const { positive, negative, ...fields } = Object.fromEntries(new FormData($("train")));
  const lines = (text) => text.split(/\r?\n/).filter((line) => line.trim());
  await run({ do: "train", positive: lines(positive), negative: lines(negative), ...fields });
  ({ stack } = await readState());
  $("train").parentElement.open = false;
  drawEdits();
});

const size = new Intl.NumberFormat("en", { notation: "compact" }).format(model.parameters);
const facts = [model.name, model.architecture, `${size} parameters`, model.quantisation];
document.title = `${model.name} · Logit Loom lens`;
$("model").textContent = facts.join(" · ");
$("chat").disabled = !model.chat;
$("train").elements.blocks.value = Math.floor((2 * model.blocks.length) / 3);
const units = ["block", ...unitsOf(model)].map((unit) => `${unit}s`);
fill($("sweeps"), "Sweep", units.map((unit) => h("button", { onclick: () => sweep(unit) }, unit)));
drawEdits();
