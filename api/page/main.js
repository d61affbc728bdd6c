// Looks at the server a few times a second, and hands what it sees to each panel.

import { startChat } from "./chat.js";
import { showDecisions } from "./decisions.js";
import { byId, colourAs } from "./dom.js";
import { count, words } from "./format.js";
import { showMemory } from "./memory.js";
import { Pace } from "./pace.js";
import { Requests } from "./requests.js";
import { get } from "./server.js";

const LOOK_EVERY_MS = 250;
const RETRY_AFTER_MS = 1000;

const pause = (timeMs) => new Promise((resume) => setTimeout(resume, timeMs));
const untilVisible = () => new Promise(requestAnimationFrame);

/** Follows one server process, and returns if it has been replaced. */
async function watch() {
  const [model] = (await get("v1/models")).data;
  const panels = [new Pace(), new Requests()];
  byId("model").textContent = model.id;
  byId("decisions").replaceChildren();
  for (let seen = 0; ; await pause(LOOK_EVERY_MS), await untilVisible()) {
    const status = await get("status");
    const { events, last, unix_s: nowS } = await get(`trace?after=${seen}`);
    if (last < seen) return;
    seen = last;
    const lossy = Object.entries(status.lossy).map(([name, value]) => ` · lossy: ${words(name)} ${value}`);
    byId("limits").textContent = `prompts up to ${count(model.max_prompt_tokens)} tokens${lossy.join("")}`;
    showLink("live");
    showMemory(status);
    showDecisions(events);
    for (const panel of panels) panel.show(status, events, nowS);
  }
}

function showLink(state, why = "") {
  colourAs(byId("link"), state);
  if (byId("link").textContent !== state) byId("link").textContent = state;
  byId("link").title = why;
}

startChat();
for (;;) {
  await watch().catch((error) => showLink("unreachable", error.message));
  await pause(RETRY_AFTER_MS);
}
