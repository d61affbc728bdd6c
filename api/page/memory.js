// Each ledger as a bar by item, and which models are resident.

import { byId, colourAs, fill, showEach } from "./dom.js";
import { bytes, percent } from "./format.js";

export function showMemory({ memory, models }) {
  showEach(byId("ledgers"), "ledger", memory.map((ledger) => [ledger.device, ledger]), showLedger);
  showEach(byId("models"), "entry", models.map((model) => [model.role, model]), (entry, { name, role, resident }) => {
    colourAs(entry, resident ? role : "free");
    fill(entry, { name: role, value: resident ? "resident" : "parked" });
    entry.title = name;
  });
}

function showLedger(element, { device, items, budget_bytes: budget, leased_bytes: leased, peak_bytes: peak }) {
  const held = Object.entries(items).filter(([, size]) => size > 0);
  fill(element, { device, leased: bytes(leased), budget: `of ${bytes(budget)} · peak ${bytes(peak)}` });
  element.querySelector(".peak").style.left = percent(peak / budget);
  showEach(element.querySelector(".bar"), "segment", held, (segment, size, item) => {
    colourAs(segment, item);
    segment.style.width = percent(size / budget);
    segment.title = `${item}: ${bytes(size)}`;
  });
  showEach(element.querySelector(".legend"), "entry", [...held, ["free", budget - leased]], (entry, size, item) => {
    colourAs(entry, item);
    fill(entry, { name: item, value: bytes(size) });
  });
}
