// Talks to the server that sent this page. Paths are relative, so that a proxy may put it under any prefix.

import { byId } from "./dom.js";

const KEY = "parkade-key";
let asking = null; // Shared by all the calls that are waiting for a key.

export const get = async (path) => (await call(path)).json();

/** Yields the chunks of a streamed answer, and throws unless it ends as a whole one does. */
export async function* stream(path, body, signal) {
  const response = await call(path, { method: "POST", body: JSON.stringify({ ...body, stream: true }), signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The server hung up before the answer was whole.");
}

async function call(path, options = {}) {
  for (;;) {
    const key = sessionStorage.getItem(KEY);
    const response = await fetch(path, { ...options, headers: key ? { authorization: `Bearer ${key}` } : {} });
    if (response.ok) return response;
    if (response.status !== 401) {
      const body = await response.json().catch(() => null);
      throw new Error(body?.error?.message ?? `The server answered ${response.status}.`);
    }
    await (asking ??= askForKey(key ? "That key is wrong." : "It is kept until this tab is closed."));
  }
}

async function askForKey(verdict) {
  byId("verdict").textContent = verdict;
  byId("unlock").showModal();
  await new Promise((closed) => byId("unlock").addEventListener("close", closed, { once: true }));
  sessionStorage.setItem(KEY, byId("key").checkValidity() ? byId("key").value.trim() : "");
  byId("key").value = "";
  asking = null;
}
