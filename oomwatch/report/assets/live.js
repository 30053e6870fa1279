// Keeps the live page current. Regions are patched in place, so focus, selection and hover survive an update.
(() => {
  const POLL_MILLISECONDS = 2000;
  const HIDDEN_POLL_MILLISECONDS = 20000;
  const TIMEOUT_MILLISECONDS = 10000;
  const STALL_MILLISECONDS = 60000;
  const TROUBLES = {
    unauthorized: "oomwatch no longer accepts this sign-in; reload the page.",
    stalled: "oomwatch answers, but has stopped recording.",
  };
  const present = () => document.getElementById("now").dataset;
  const banner = document.getElementById("offline");
  const icon = document.querySelector("link[rel=icon]");
  const calmIcon = icon.href;
  let range = document.querySelector(".ranges [aria-current]").dataset.range;
  let timelineDue = 0;
  let lastUpdate = Date.now();
  let lastProgress = Date.now();

  // Behind a proxy, `/prefix` may be served without its slash, and relative links would then miss the prefix.
  if (!location.pathname.endsWith("/")) history.replaceState(null, "", `${location.pathname}/${location.search}`);

  const keyOf = (node) => `${node.nodeName} ${node.dataset?.key ?? ""}`;

  function patch(old, fresh) {
    if (old.isEqualNode(fresh)) return;
    if (old.nodeType !== Node.ELEMENT_NODE) {
      old.nodeValue = fresh.nodeValue;
      return;
    }
    for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
    for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
    const wanted = [...fresh.childNodes];
    let next = old.firstChild;
    wanted.forEach((child, position) => {
      const stillWanted = (node) => node.dataset?.key && wanted.slice(position).some((other) => keyOf(other) === keyOf(node));
      // Look ahead for this child's old self, but never past a keyed node that is to stay.
      let match = next;
      while (match && keyOf(match) !== keyOf(child)) match = stillWanted(match) ? null : match.nextSibling;
      if (!match) return void old.insertBefore(child, next);
      while (next !== match) next = removeAndAdvance(next);
      next = match.nextSibling;
      patch(match, child);
    });
    while (next) next = removeAndAdvance(next);
  }

  function removeAndAdvance(node) {
    const next = node.nextSibling;
    node.remove();
    return next;
  }

  async function load(part) {
    const asked = range;
    // Built from `origin`, which leaves out any password in the address: fetch refuses those.
    const response = await fetch(`${location.origin}${location.pathname}?part=${part}&range=${asked}`, {
      cache: "no-store",
      signal: AbortSignal.timeout(TIMEOUT_MILLISECONDS),
    });
    if (response.status === 401) throw new Error("unauthorized");
    const answer = new DOMParser().parseFromString(response.ok ? await response.text() : "", "text/html");
    const regions = answer.querySelectorAll("[data-region]");
    if (!regions.length) throw new Error("not oomwatch");
    if (part === "timeline" && asked !== range) return;
    for (const region of regions) patch(document.getElementById(region.id), region);
    if (part === "timeline") timelineDue = Date.now() + regions[0].dataset.refreshSeconds * 1000 - POLL_MILLISECONDS / 2;
    chartHover.draw();
  }

  function showTrouble(error) {
    const since = `${new Date(present().time * 1000).toISOString().slice(11, 19)} UTC`;
    const trouble = error && (TROUBLES[error.message] ?? "oomwatch is not answering; still trying.");
    const text = error ? `${trouble} This page is from ${since}, and says nothing of vLLM now.` : "";
    if (banner.textContent !== text) banner.textContent = text;
    banner.hidden = !error;
    document.body.classList.toggle("stale", Boolean(error));
    document.title = `${error ? "Out of date: " : ""}${present().title}`;
    const wanted = document.querySelector("[data-key=pressing]") ? calmIcon.replace("168578", "b3261e") : calmIcon;
    if (icon.href !== wanted) icon.href = wanted;
  }

  async function update() {
    lastUpdate = Date.now();
    try {
      const before = { ...present() };
      await load("now");
      if (present().lastIncident !== before.lastIncident) timelineDue = 0;
      if (Date.now() >= timelineDue && !document.hidden) await load("timeline");
      if (present().time !== before.time) lastProgress = Date.now();
      showTrouble(Date.now() - lastProgress > STALL_MILLISECONDS ? new Error("stalled") : null);
    } catch (error) {
      showTrouble(error);
    }
  }

  async function poll() {
    // A hidden tab asks just often enough for its title to tell of an incident.
    if (!document.hidden || Date.now() - lastUpdate >= HIDDEN_POLL_MILLISECONDS) await update();
    setTimeout(poll, POLL_MILLISECONDS);
  }

  document.querySelector(".ranges").addEventListener("click", (event) => {
    const link = event.target.closest("a");
    if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    document.querySelector(".ranges [aria-current]").removeAttribute("aria-current");
    link.setAttribute("aria-current", "true");
    range = link.dataset.range;
    history.replaceState(null, "", `?range=${range}`);
    timelineDue = 0;
    load("timeline").catch(showTrouble);
  });
  document.addEventListener("visibilitychange", () => document.hidden || update());
  showTrouble(null);
  setTimeout(poll, POLL_MILLISECONDS);
})();
