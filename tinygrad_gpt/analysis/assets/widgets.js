// What every panel is made of. Text reaches the page only as text nodes, never as HTML.

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const count = data.ids.length;
const bytes = (base64) => Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));

function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

const fill = (id, ...children) => byId(id).replaceChildren(...children);
const blue = (alpha) => `rgba(37, 99, 235, ${alpha})`;
const number = (text) => make("span", { className: "number" }, text);
const clamp = (value, least, most) => Math.max(least, Math.min(most, value));

// Rounding makes 1 of what is just under it, so only the caller can know that something is certain.
function percent(p, { digits = 0, isCertain = false } = {}) {
  const shown = (100 * p).toFixed(digits);
  if (isCertain) return "100%";
  if (Number(shown) === 100) return `>${100 - 10 ** -digits}%`;
  return Number(shown) === 0 ? "≈0%" : `${shown}%`;
}

// Tokens

// A character that leaves no mark, or that reorders its neighbours, is written out.
const INVISIBLE = /(?! )[\p{C}\p{Z}\p{Default_Ignorable_Code_Point}\u2800]/gu;
const SIGNS = { "\n": "↵", "\t": "⇥", "\r": "\\r" };
const writtenOut = (character) => SIGNS[character] ?? `\\u{${character.codePointAt(0).toString(16)}}`;
const inText = (id) => data.vocabulary[id].replace(INVISIBLE, writtenOut).replace(/^\p{M}/u, "◌$&") || "∅";
const alone = (id) => inText(id).replaceAll(" ", "·");
const numbered = (token) => `${token} ${alone(data.ids[token])}`;

// <bdi> keeps right-to-left text from reordering the sentence around it. The position tells equal tokens apart.
const word = (id) => make("bdi", { className: "text", dir: "ltr", title: alone(id) }, alone(id));
const named = (token) => make("span", { className: "named" }, word(data.ids[token]), make("sub", {}, token));

// The pointer. Only one that moves is pointing: not a finger, and not one that the page scrolls under.

let lastPlace = null;
const placeOf = (event) => `${event.screenX} ${event.screenY}`;
const isPointing = (event) => event.pointerType !== "touch" && placeOf(event) !== lastPlace;
addEventListener("pointermove", (event) => (lastPlace = placeOf(event)));

// Keys

const bringIntoView = (element) => element?.scrollIntoView({ block: "nearest", inline: "nearest" });
const MOVES = ["ArrowLeft", "ArrowRight", "ArrowUp", "ArrowDown", "Home", "End"];

// `move` is given the key's name and returns what is now selected. The page scrolls only if that is out of sight.
function onKey(control, move) {
  control.onkeydown = (event) => {
    if (!MOVES.includes(event.key) || event.altKey || event.metaKey) return;
    event.preventDefault();
    bringIntoView(move(event.key));
  };
}

// A browser is content if Tab leads to a control of which only an edge can be seen.
addEventListener("keydown", ({ key }) => key === "Tab" && setTimeout(() => bringIntoView(document.activeElement)));

// Lists. Each is one tab stop, and each of its options holds a value for the field that `data-pins` names.

const optionsOf = (list) => [...list.querySelectorAll("[role=option]")];
const selectedIn = (list) => list.querySelector("[aria-selected=true]");
const optionAt = (event) => event.target.closest("[role=option]");
const option = (tag, value, ...children) => make(tag, { role: "option", value }, ...children);
const withBar = (share, element) => Object.assign(element, { style: `--share: ${share}` }); // from 0 to 1

function markSelected(list, value) {
  list.removeAttribute("aria-activedescendant");
  for (const element of optionsOf(list)) {
    element.id = `${list.id}-${element.value}`;
    element.ariaSelected = element.value === value;
    if (element.value === value) list.setAttribute("aria-activedescendant", element.id);
  }
}

// The option that a keystroke leads to. Up and down go by where options lie, since a prompt's lines differ in length.
function optionAfter(key, list) {
  const options = optionsOf(list);
  const from = selectedIn(list);
  const middle = (element) => element.offsetLeft + element.offsetWidth / 2;
  const [down, across] = [(to) => to.offsetTop - from.offsetTop, (to) => Math.abs(middle(to) - middle(from))];
  const nearest = (sign) =>
    options.filter((to) => sign * down(to) > 0).sort((a, b) => sign * (down(a) - down(b)) || across(a) - across(b))[0];
  const beside = (sign) => options[options.indexOf(from) + sign];
  const step = (find, sign) => (from ? (find(sign) ?? from) : options[0]);
  if (key === "ArrowLeft") return step(beside, -1);
  if (key === "ArrowRight") return step(beside, 1);
  if (key === "ArrowUp") return step(nearest, -1);
  if (key === "ArrowDown") return step(nearest, 1);
  return { Home: options[0], End: options.at(-1) }[key];
}

// Scrolls a list to its selected option. scrollIntoView would move the page too.
function reveal(list) {
  const element = selectedIn(list);
  if (!element) return;
  const labels = parseFloat(getComputedStyle(list).scrollPaddingTop) || 0;
  const within = (scroll, start, size, room) => clamp(scroll, start + size - room, start - labels);
  list.scrollTop = within(list.scrollTop, element.offsetTop, element.offsetHeight, list.clientHeight);
  list.scrollLeft = within(list.scrollLeft, element.offsetLeft, element.offsetWidth, list.clientWidth);
}
