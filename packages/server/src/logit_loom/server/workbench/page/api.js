// Talking to the server, and showing the progress of what it is doing.

import { $ } from "./dom.js";

const UNREACHABLE = "The lens does not answer. Is loom lens web still running?";

const jobs = new Map();

async function send(path, body, signal) {
  const options = body && { method: "POST", body: JSON.stringify(body), signal };
  const response = await fetch(path, options).catch((error) => {
    throw error.name === "AbortError" ? error : new Error(UNREACHABLE);
  });
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

export const readState = async () => (await send("api/state")).json();

export const amend = async (change) => (await send("api/edits", change)).json();

async function* lines(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let chunk; !(chunk = await reader.read()).done; ) {
    const parts = (rest + chunk.value).split("\n");
    rest = parts.pop();
    yield* parts.map((line) => JSON.parse(line));
  }
}

/** Run a job. It cancels an earlier one of the same kind, whose answer would be stale. */
export async function run(request) {
  cancel(request.do);
  const job = { controller: new AbortController(), progress: null };
  jobs.set(request.do, job);
  showProgress();
  try {
    let result;
    for await (const line of lines(await send("api/run", request, job.controller.signal))) {
      if (line.error) throw new Error(line.error.message);
      ({ progress: job.progress, result } = line);
      showProgress();
    }
    job.controller.signal.throwIfAborted();
    if (!result) throw new Error("the server stopped before it answered");
    return result;
  } finally {
    if (jobs.get(request.do) === job) jobs.delete(request.do);
    showProgress();
  }
}

/** Hanging up is what cancels a job. With no kinds, all are. */
export function cancel(...kinds) {
  for (const [kind, job] of jobs) if (!kinds.length || kinds.includes(kind)) job.controller.abort();
}

function showProgress() {
  const progress = [...jobs.values()].find((job) => job.progress)?.progress;
  $("status").hidden = !jobs.size;
  $("task").textContent = progress?.task ?? "Working";
  if (progress) $("progress").value = progress.done / (progress.total || 1);
  else $("progress").removeAttribute("value");
}
