// Keeps a page current by fetching it again and changing only the nodes that differ. This preserves
// focus, scroll position, open sections and half-typed fields.

// Resolves to the page, or to null. The browser parses it, so no string becomes markup here.
export function load(url, fields) {
  return new Promise((resolve) => {
    const request = new XMLHttpRequest();
    request.open(fields ? "POST" : "GET", url);
    request.setRequestHeader("X-Live", "1");
    request.responseType = "document";
    request.timeout = 30000;
    request.onloadend = () => resolve(request.status === 200 ? request.response : null);
    request.send(fields);
  });
}

// Elements with an id are matched only by that id, so that one button never turns into another.
export function patch(old, next) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== next.nodeValue) old.nodeValue = next.nodeValue;
    return;
  }
  if (old.isEqualNode(next)) return;
  for (const name of new Set([...old.getAttributeNames(), ...next.getAttributeNames()])) {
    const value = next.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  const wanted = new Set([...next.children].map((it) => it.id));
  const named = new Map();
  for (const child of [...old.children].filter((it) => it.id)) {
    if (wanted.has(child.id)) named.set(child.id, child);
    else child.remove();
  }
  let at = old.firstChild;
  const drop = () => {
    const gone = at;
    at = at.nextSibling;
    gone.remove();
  };
  for (const child of [...next.childNodes]) {
    if (named.has(child.id)) while (at && !at.id) drop();
    const fits = at && !at.id && at.nodeName === child.nodeName;
    const twin = child.id ? named.get(child.id) : fits && at;
    if (twin) patch(twin, child);
    if (twin && twin === at) at = at.nextSibling;
    else old.insertBefore(twin || child, at);
  }
  while (at) drop();
}

function showLocalTimes(page) {
  const format = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });
  for (const time of page.querySelectorAll("time")) time.textContent = format.format(new Date(time.dateTime));
}

async function follow(main) {
  while (Number(main.dataset.refresh)) {
    await new Promise((resolve) => setTimeout(resolve, main.dataset.refresh * (document.hidden ? 10000 : 1000)));
    const page = await load(location.href);
    const next = page?.querySelector("main");
    document.getElementById("offline").hidden = Boolean(next);
    if (!next) continue;
    // A redirect means that the session has ended.
    if (new URL(page.URL).pathname !== location.pathname) return location.reload();
    showLocalTimes(page);
    document.title = page.title;
    patch(main, next);
  }
}

showLocalTimes(document);
follow(document.querySelector("main"));
