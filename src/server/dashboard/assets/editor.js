// Checks a spec as it is typed, and jumps to a diagnostic's line. The form also works without this.

import { load, patch } from "./live.js";

const form = document.querySelector("form[data-check]");
const text = document.getElementById("text");
let edits = 0;

function numberLines() {
  const lines = document.getElementById("lines");
  text.rows = text.value.split("\n").length;
  while (lines.children.length < text.rows) lines.append(document.createElement("li"));
  while (lines.children.length > text.rows) lines.lastElementChild.remove();
  text.scrollTop = 0;
}

async function check() {
  const own = ++edits;
  await new Promise((resolve) => setTimeout(resolve, 400));
  if (own !== edits) return;
  const page = await load(form.dataset.check, new URLSearchParams(new FormData(form)));
  if (own !== edits || !page?.getElementById("diagnostics")) return;
  for (const id of ["lines", "diagnostics"]) patch(document.getElementById(id), page.getElementById(id));
  form.querySelector("[role=alert]")?.remove();
}

function goTo({ line, column }) {
  const lines = text.value.split("\n");
  const before = [...lines.slice(0, line - 1), [...(lines[line - 1] ?? "")].slice(0, column - 1).join("")];
  const at = before.join("\n").length;
  text.setSelectionRange(at, at);
  text.focus({ preventScroll: true });
  document.getElementById("lines").children[line - 1]?.scrollIntoView({ block: "center" });
}

form?.addEventListener("input", ({ target }) => {
  if (target === text) numberLines();
  if (target === text || target.name === "values") check();
});
form?.addEventListener("click", ({ target }) => target.dataset.line && goTo(target.dataset));
