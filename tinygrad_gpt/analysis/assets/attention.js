// The attention panel. A view is a token (the query), a key and an index into `heads`.

const RANKED_HEADS = 8;
const MAP_LABELS = 20; // on each axis
const triangle = (rows) => (rows * (rows + 1)) / 2;
const heads = data.attention.flatMap(({ heads: length, weights }, layer) => {
  const maps = bytes(weights);
  return Array.from({ length }, (_, index) => ({ layer, index, map: maps.subarray(index * triangle(count)) }));
});
const headName = (head) => `Layer ${heads[head].layer}, head ${heads[head].index}`;

// A map holds the square roots of its weights, and the shades follow those.
const weight = ({ head, token, key }) => (key > token ? 0 : (heads[head].map[triangle(token) + key] / 255) ** 2);
const weightText = (view) => percent(weight(view), { isCertain: view.token === 0 && view.key === 0 });
const weighted = (value, name, view) => withBar(weight(view), option("div", value, name, number(weightText(view))));

function paint(canvas, head) {
  canvas.width = canvas.height = count;
  const image = new ImageData(count, count);
  const pixels = new Uint32Array(image.data.buffer); // from the highest byte: alpha, blue, green, red
  for (let token = 0; token < count; token++) {
    for (let key = 0; key <= token; key++) {
      pixels[token * count + key] = (heads[head].map[triangle(token) + key] << 24) | 0xeb6325;
    }
  }
  // The option keeps the picture off the GPU, where WebKit can leave a large one blank.
  canvas.getContext("2d", { willReadFrequently: true }).putImageData(image, 0, 0);
  return canvas;
}

function buildAttention() {
  const label = (side, text) => make("div", { className: `label ${side}`, ariaHidden: true }, text);
  const columns = Math.max(...data.attention.map((layer) => layer.heads));
  byId("heads").style = `--heads: ${columns}; --layers: ${data.attention.length}`;
  fill("heads", label("top left", "head\nlayer"));
  for (let index = 0; index < columns; index++) byId("heads").append(label("top", index));
  heads.forEach(({ layer, index }, head) => {
    if (index === 0) byId("heads").append(label("left", layer));
    byId("heads").append(option("div", head, paint(make("canvas"), head), make("span")));
  });
  buildKeyMenu();
  buildMap();
}

// A menu finds what is typed at the start of an entry, so the word comes first.
function buildKeyMenu() {
  const entry = (id, key) => new Option(`${alone(id).replace(/^·+(?=[^·])/, "")} (${key})`, key);
  fill("key", new Option("(the token before)", ""), ...data.ids.map(entry));
  byId("key").onchange = ({ target }) => pin({ key: target.value ? Number(target.value) : undefined });
}

function buildMap() {
  const plot = byId("plot");
  const inside = (at) => clamp(Math.floor(at), 0, count - 1);
  const cellAt = ({ clientX, clientY }) => {
    const { left, top, width } = plot.getBoundingClientRect();
    return { token: inside((count * (clientY - top)) / width), key: inside((count * (clientX - left)) / width) };
  };
  plot.onclick = (event) => pin(cellAt(event));
  plot.onpointermove = (event) => isPointing(event) && showWeight(viewOf(cellAt(event)));
  plot.onpointerleave = () => showWeight(viewOf());
  onKey(plot, (name) => {
    const view = viewOf();
    const token = { ArrowUp: view.token - 1, ArrowDown: view.token + 1, Home: 0, End: count - 1 }[name] ?? view.token;
    const key = { ArrowLeft: view.key - 1, ArrowRight: view.key + 1 }[name] ?? view.key;
    pin({ token: inside(token), key: inside(key) });
    return byId("row-mark");
  });
}

function showAllHeads(view) {
  const weights = heads.map((_, head) => weight({ ...view, head }));
  const isLater = view.key > view.token;
  optionsOf(byId("heads")).forEach((cell, head) => {
    const text = weightText({ ...view, head });
    cell.lastChild.textContent = isLater ? "" : text.replace(/[≈%]/g, "");
    cell.title = cell.ariaLabel = `${headName(head)}: ${text}`;
    cell.style.background = `rgba(192, 38, 211, ${0.55 * weights[head]})`;
  });
  byId("key").value = pinned.key ?? "";
  const [token, key] = [named(view.token), named(view.key)];
  if (isLater) fill("strongest-name", "No head lets ", token, " attend to ", key, ", which comes later.");
  else fill("strongest-name", "The heads in which ", token, " attends most to ", key);
  const strongest = isLater ? [] : ranking(weights).slice(0, RANKED_HEADS);
  fill("strongest", ...strongest.map((head) => weighted(head, headName(head), { ...view, head })));
}

// Evenly spaced labels, which make room for the chosen one.
function axis(chosen) {
  const step = Math.ceil(count / MAP_LABELS);
  const isLabelled = (at) => at === chosen || (at % step === 0 && Math.abs(at - chosen) >= step);
  return [...data.ids.keys()].filter(isLabelled).map((at) => {
    const style = `--at: ${(100 * (at + 0.5)) / count}%`;
    return make("span", { className: at === chosen ? "text chosen" : "text", style }, numbered(at));
  });
}

function showWeight(view) {
  const [token, key] = [named(view.token), named(view.key)];
  if (view.key > view.token) fill("weight", token, " cannot attend to ", key, ", which comes later.");
  else fill("weight", token, " gives ", make("b", {}, weightText(view)), " to ", key, ".");
}

function showHead(view) {
  const weights = data.ids.map((_, key) => weight({ ...view, key }));
  optionsOf(byId("tokens")).forEach((element, key) => {
    element.style.backgroundColor = blue(0.6 * Math.sqrt(weights[key]));
    element.classList.toggle("key", key === view.key);
  });
  fill("head-name", headName(view.head), view.head === pinned.head ? "" : " (preview)");
  paint(byId("map"), view.head);
  byId("figure").style = `--count: ${count}; --token: ${view.token}; --key: ${view.key}`;
  fill("rows", ...axis(view.token));
  fill("columns", ...axis(view.key));
  showWeight(view);
  showRow(view, weights);
}

// Choosing a key leaves this list as it is. Another row starts at the top, with its largest weights.
function showRow(view, weights) {
  const [list, row] = [byId("weights"), `${view.head} ${view.token}`];
  if (list.dataset.row === row) return;
  list.dataset.row = row;
  list.scrollTop = 0;
  fill("weights-name", "All the weights of ", named(view.token));
  const keys = ranking(weights.slice(0, view.token + 1));
  fill("weights", ...keys.map((key) => weighted(key, named(key), { ...view, key })));
}
