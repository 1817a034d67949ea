// The body of a function that lists a page's flaws.

const flaws = [];
const all = (selector) => [...document.querySelectorAll(selector)];
const root = document.documentElement;

if (root.scrollWidth > root.clientWidth) flaws.push("it scrolls sideways");
if (all("h1").length !== 1) flaws.push("it has not exactly one heading");
if (all("planted").length) flaws.push("a user's text has become markup");
const ids = all("[id]").map((it) => it.id);
flaws.push(...ids.filter((id, at) => ids.indexOf(id) !== at).map((id) => `${id} is the id of two`));
for (const it of all("input:not([type=hidden], [hidden]), select, textarea")) {
  if (!it.labels.length) flaws.push(`${it.name} has no label`);
}
for (const { name } of performance.getEntriesByType("resource")) {
  if (!name.startsWith(location.origin)) flaws.push(`it has asked for ${name}`);
}

// Check text contrast against level AA of WCAG 2.
const pen = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
const known = new Map();
function luminance(colour) {
  if (!known.has(colour)) {
    pen.fillStyle = colour;
    pen.fillRect(0, 0, 1, 1);
    const linear = (it) => (it <= 0.04045 ? it / 12.92 : ((it + 0.055) / 1.055) ** 2.4);
    const [red, green, blue] = [...pen.getImageData(0, 0, 1, 1).data].map((it) => linear(it / 255));
    known.set(colour, 0.2126 * red + 0.7152 * green + 0.0722 * blue);
  }
  return known.get(colour);
}
function ground(it) {
  const colour = getComputedStyle(it).backgroundColor;
  return colour === "rgba(0, 0, 0, 0)" ? ground(it.parentElement) : colour;
}
const hasText = (it) => [...it.childNodes].some((child) => child.nodeType === Node.TEXT_NODE && child.data.trim());
for (const it of all("body *").filter((it) => it instanceof HTMLElement && hasText(it))) {
  const [dark, light] = [getComputedStyle(it).color, ground(it)].map(luminance).sort((a, b) => a - b);
  if ((light + 0.05) / (dark + 0.05) < 4.5) flaws.push(`"${it.textContent.trim().slice(0, 30)}" is too faint`);
}
const isDark = luminance(ground(document.body)) < 0.2;
if (isDark !== matchMedia("(prefers-color-scheme: dark)").matches) flaws.push("it ignores the colour scheme");
return flaws;
