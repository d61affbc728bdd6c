// The conversation. As much of an answer as was shown is remembered, even if it was stopped.

import { byId, fill, fromTemplate } from "./dom.js";
import { count } from "./format.js";
import { stream } from "./server.js";

const NEAR_END_PX = 60;

let messages = [];
let answering = null; // The AbortController of the answer in progress.

export function startChat() {
  byId("composer").addEventListener("submit", (event) => {
    event.preventDefault();
    const text = byId("message").value.trim();
    if (text && !answering) ask(text);
  });
  byId("message").addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    byId("composer").requestSubmit();
  });
  byId("stop").addEventListener("click", () => answering.abort());
  byId("clear").addEventListener("click", () => {
    answering?.abort();
    messages = [];
    byId("turns").replaceChildren();
  });
}

async function ask(text) {
  const history = messages; // Clearing starts another list, which this answer must not join.
  const question = { role: "user", content: text };
  const body = { messages: [...history, question], stream_options: { include_usage: true } };
  byId("message").value = "";
  fill(addTurn("user"), { content: text });
  const turn = addTurn("assistant");
  setAnswering(new AbortController());
  try {
    for await (const chunk of stream("v1/chat/completions", body, answering.signal)) {
      followingTheEnd(() => showChunk(turn, chunk));
    }
  } catch (error) {
    const stopped = answering.signal.aborted;
    turn.classList.toggle("failed", !stopped);
    followingTheEnd(() => fill(turn, { note: stopped ? "Stopped." : error.message }));
  }
  const content = turn.querySelector(".content").textContent;
  if (content) history.push(question, { role: "assistant", content });
  setAnswering(null);
}

function showChunk(turn, { choices, usage, parkade }) {
  const { content, reasoning_content: reasoning } = choices[0]?.delta ?? {};
  if (reasoning) {
    turn.querySelector("details").hidden = false;
    turn.querySelector(".reasoning").append(reasoning);
  }
  if (content) turn.querySelector(".content").append(content);
  if (usage && parkade) fill(turn, { note: describe(usage, parkade) });
}

function describe(usage, { timings, compression, max_tokens_granted: limit }) {
  const cached = usage.prompt_tokens_details?.cached_tokens;
  const notes = [
    `${count(usage.completion_tokens)} tokens`,
    timings.decode_tokens_per_s && `${count(timings.decode_tokens_per_s)} a second`,
    cached && `${count(cached)} of the prompt's ${count(usage.prompt_tokens)} cached`,
    compression && `prompt cut from ${count(compression.source_tokens)} to ${count(compression.kept_tokens)}`,
    usage.completion_tokens === limit && "stopped at the limit",
  ];
  return notes.filter(Boolean).join(" · ");
}

function addTurn(role) {
  const turn = fromTemplate("turn");
  turn.classList.add(role);
  byId("turns").append(turn);
  byId("turns").scrollTop = byId("turns").scrollHeight;
  return turn;
}

function setAnswering(controller) {
  answering = controller;
  byId("send").hidden = byId("turns").ariaBusy = Boolean(controller);
  byId("stop").hidden = !controller;
}

/** Keeps the newest text in view, unless the reader has scrolled away from it. */
function followingTheEnd(change) {
  const turns = byId("turns");
  const wasAtEnd = turns.scrollHeight - turns.scrollTop - turns.clientHeight < NEAR_END_PX;
  change();
  if (wasAtEnd) turns.scrollTop = turns.scrollHeight;
}
