// @ts-check
/// <reference lib="dom" />
/// <reference lib="dom.iterable" />

// Keeps a page current by fetching it again, and adds the keys. Every page works without it.

const REFRESH_MS = 2000;
const PATIENCE_MS = 20000;

/** @param {string} id */
const element = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/** What the server last sent for each live part. The page's own copy may have been opened or highlighted. */
const shown = new Map();
let lastHeard = Date.now();

/**
 * Replaces a part, and keeps what the reader has done in it: the focus, and what is opened or scrolled.
 * @param {Element} old
 * @param {Element} fresh
 */
function replace(old, fresh) {
  /** @param {string | null} address */
  const stops = (address) =>
    [...old.querySelectorAll("a, summary")].filter((it) => it.getAttribute("href") === address);
  const focused = old.contains(document.activeElement) ? document.activeElement : null;
  const address = focused?.getAttribute("href") ?? null;
  const place = focused ? stops(address).indexOf(focused) : -1;
  const opened = [...old.querySelectorAll("details[open]")].map((it) => it.id);
  const scrolled = [...old.querySelectorAll(".table, .picture")].map((it) => it.scrollLeft);

  old.replaceChildren(...fresh.childNodes);
  opened.forEach((id) => document.getElementById(id)?.setAttribute("open", ""));
  old.querySelectorAll(".table, .picture").forEach((it, index) => it.scrollLeft = scrolled[index] ?? 0);
  if (focused) {
    const same = stops(address);
    /** @type {HTMLElement} */ (same[place] ?? same[0] ?? element("content")).focus({ preventScroll: true });
  }
}

async function refresh() {
  const response = await fetch(location.href, { signal: AbortSignal.timeout(PATIENCE_MS) });
  if (response.status >= 500) throw new Error(response.statusText);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  document.title = page.title;
  const selection = getSelection();
  for (const fresh of page.querySelectorAll("[data-live]")) {
    const old = document.getElementById(fresh.id);
    // Text that is being copied must stay where it is.
    const isSelected = old && selection && !selection.isCollapsed && old.contains(selection.anchorNode);
    if (old && !isSelected && shown.get(fresh.id) !== fresh.innerHTML) {
      shown.set(fresh.id, fresh.innerHTML);
      replace(old, fresh);
    }
  }
  highlight();
}

const isPaused = () => element("pause").ariaPressed === "true";

async function keepRefreshing() {
  let trouble = "";
  if (isPaused()) {
    trouble = "The view is frozen.";
  } else if (!document.hidden) {
    await refresh().then(() => lastHeard = Date.now(), () => trouble = "The console does not answer.");
  }
  const banner = element("unreachable");
  banner.hidden = !trouble;
  banner.textContent = `${trouble} This is how things were ${Math.round((Date.now() - lastHeard) / 1000)}s ago.`;
  setTimeout(keepRefreshing, REFRESH_MS);
}

/** Picks out the lines of the node that the pointer or the focus is on. */
function highlight() {
  const id = document.querySelector(".node:hover, .node:focus")?.getAttribute("data-node");
  for (const edge of document.querySelectorAll(".edge")) {
    const isOwn = !!id && !!edge.getAttribute("data-ends")?.split(" ").includes(id);
    edge.classList.toggle("chosen", isOwn);
    edge.classList.toggle("faded", !!id && !isOwn);
  }
}

function toggleTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const theme = (document.documentElement.dataset.theme ?? system) === "dark" ? "light" : "dark";
  document.documentElement.dataset.theme = theme;
  localStorage.setItem("theme", theme);
}

/** @param {KeyboardEvent} event */
function useShortcut(event) {
  const isTyping = event.target instanceof Element && event.target.matches("input, select");
  if (isTyping || event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.key === "/") {
    event.preventDefault();
    document.querySelector("input")?.focus();
  }
  for (const control of document.querySelectorAll("[aria-keyshortcuts]")) {
    if (control instanceof HTMLElement && control.ariaKeyShortcuts === event.key) control.click();
  }
}

// Before the page is drawn, so that it does not flash in the other theme.
const chosenTheme = localStorage.getItem("theme");
if (chosenTheme) document.documentElement.dataset.theme = chosenTheme;

addEventListener("DOMContentLoaded", () => {
  element("theme").addEventListener("click", toggleTheme);
  element("pause").addEventListener("click", () => element("pause").ariaPressed = String(!isPaused()));
  document.addEventListener("keydown", useShortcut);
  ["mouseover", "focusin", "focusout"].forEach((type) => document.addEventListener(type, highlight));
  setTimeout(keepRefreshing, REFRESH_MS);
});
