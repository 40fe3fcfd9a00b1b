// Draws what inspection.py measured. Every panel shows one view: what is pinned, or what the pointer previews.

const RANKED_TOKENS = 5;
const NEXT_TOKENS = 14;
const lists = document.querySelectorAll("[role=listbox]");
const pinned = { token: count - 1, head: 0 };

// Until a key is pinned, it is the token before.
function viewOf(preview = {}) {
  const view = { ...pinned, ...preview };
  return { ...view, key: view.key ?? Math.max(0, view.token - 1) };
}

function show(preview) {
  const view = viewOf(preview);
  showSurprise(view.token);
  showPredictions(view.token);
  if (heads.length) {
    showAllHeads(view);
    showHead(view);
  }
  for (const list of lists) markSelected(list, viewOf()[list.dataset.pins]);
}

// Other lists scroll to the choice. The list in which it was made holds still.
function pin(choice, source) {
  Object.assign(pinned, choice);
  show();
  if ("token" in choice && source !== byId("tokens")) reveal(byId("tokens"));
  if ("head" in choice && source !== byId("heads")) reveal(byId("heads"));
}

for (const list of lists) {
  const choiceOf = (element) => (element ? { [list.dataset.pins]: element.value } : {});
  list.onclick = (event) => optionAt(event) && pin(choiceOf(optionAt(event)), list);
  onKey(list, (name) => {
    pin(choiceOf(optionAfter(name, list)), list);
    return selectedIn(list);
  });
  if (!("previews" in list.dataset)) continue;
  let previewed = null;
  const preview = (element) => {
    if (element !== previewed) show(choiceOf(element));
    previewed = element;
  };
  list.onpointermove = (event) => isPointing(event) && preview(optionAt(event));
  list.onpointerleave = list.onscroll = () => preview(null);
}

// The prompt and its surprise

const surprise = [0, ...data.surprise]; // the first token is not predicted
const mostBits = Math.max(1, ...surprise);
const bits = (token) => `${surprise[token].toFixed(2)} bits`;

function buildPrompt() {
  data.ids.forEach((id, token) => {
    const text = inText(id).trim() ? inText(id) : alone(id);
    byId("tokens").append(withBar(surprise[token] / mostBits, option("span", token, text)));
    if (data.vocabulary[id].endsWith("\n")) byId("tokens").append(make("div", { className: "break" }));
  });
  const row = (token) => withBar(surprise[token] / mostBits, option("div", token, named(token), number(bits(token))));
  fill("surprising", ...ranking(surprise).filter((token) => token > 0).slice(0, RANKED_TOKENS).map(row));
  byId("surprising").hidden = byId("surprising-name").hidden = count === 1;

  const mean = surprise.reduce((sum, each) => sum + each) / (count - 1);
  const figures = `${count} tokens · ${mean.toFixed(2)} bits a token · perplexity ${(2 ** mean).toFixed(1)}`;
  fill("summary", `${data.parameters.toLocaleString("en")} parameters · ${count > 1 ? figures : "1 token"}`);
  document.title = byId("title").textContent = data.title;
}

function showSurprise(token) {
  const state = make("b", {}, token === pinned.token ? "Pinned: " : "Preview: ");
  fill("readout", state, named(token), ` (id ${data.ids[token]})\n`);
  if (token === 0) return byId("readout").append("Nothing comes before it, so it is not predicted.");
  const { ids, p } = data.predictions.at(-1);
  const tenths = (p) => percent(p, { digits: 1 });
  const chance = 2 ** -surprise[token];
  const probability = chance < 0.001 ? chance.toExponential(1) : tenths(chance);
  byId("readout").append("Surprise ", make("b", {}, bits(token)), ` (p = ${probability})\n`);
  byId("readout").append("Likeliest here: ", word(ids[token - 1][0]), ` ${tenths(p[token - 1][0])}`);
}

// Predictions after each layer

function showPredictions(token) {
  fill("predicted", "After ", named(token));
  const rows = data.predictions.map(({ ids, p }, layer) => {
    const cells = ids[token].map((id, rank) => {
      const className = id === data.ids[token + 1] ? "right" : "";
      const style = `background: ${blue(0.08 + 0.5 * p[token][rank])}`;
      return make("div", { className, style }, word(id), " ", number(percent(p[token][rank])));
    });
    const name = data.predictions.length > 1 ? `layer ${layer}` : "output";
    return make("tr", {}, make("th", {}, name), make("td", {}, ...cells));
  });
  fill("predictions", ...rows);
  byId("layers").style = `--rows: ${rows.length}`;
}

// The next token

const logits = new Float32Array(bytes(data.logits).buffer);
const ranked = ranking(logits);
const modelsOwn = distribution(logits, ranked, { temperature: 1, topK: 0, topP: 1 });

// What the sampler keeps under the controls, and a sentence about that or about what is wrong with them.
function sample() {
  // A field's step is only for its arrows, so any number in range may be typed.
  const read = (id, empty) => (byId(id).value || byId(id).validity.badInput ? byId(id).valueAsNumber : empty);
  const [temperature, topK, topP] = [read("temperature", 1), read("top-k", 0), read("top-p", 1)];
  if (!(temperature >= 0)) return [[], "The temperature must be a number, 0 or more."];
  if (!(topK >= 0 && Number.isInteger(topK))) return [[], "Top-k must be a whole number, 0 or more."];
  if (!(topP > 0 && topP <= 1)) return [[], "Top-p must be above 0, and at most 1."];

  const kept = distribution(logits, ranked, { temperature, topK, topP }, data.massTolerance);
  const entropy = kept.reduce((sum, p) => (p > 0 ? sum - p * Math.log2(p) : sum), 0);
  const [some, all] = [kept.length, ranked.length].map((length) => length.toLocaleString("en"));
  return [kept, `${some} of ${all} tokens can be drawn. Entropy: ${entropy.toFixed(2)} bits.`];
}

function showNext() {
  const [kept, sentence] = sample();
  fill("kept", sentence);
  const longest = Math.max(kept[0] ?? 0, modelsOwn[0]);
  const bar = (className, p) => make("div", { className, style: `width: ${(100 * p) / longest}%` });
  const rows = ranked.slice(0, NEXT_TOKENS).map((id, rank) => {
    const isKept = rank < kept.length;
    const bars = make("td", {}, bar("bar", kept[rank] ?? 0), bar("bar own", modelsOwn[rank]));
    const text = isKept ? percent(kept[rank], { digits: 1, isCertain: kept.length === 1 }) : "cut";
    const share = make("td", { className: "number" }, kept.length ? text : "");
    return make("tr", { className: isKept ? "" : "cut" }, make("td", {}, word(id)), bars, share);
  });
  fill("next", ...rows);
}

for (const id of ["temperature", "top-k", "top-p"]) {
  const [field, slider] = [byId(id), byId(`${id}-slider`)];
  slider.oninput = () => (field.value = id === "top-k" && slider.value === "0" ? "" : slider.value);
  field.oninput = () => (slider.value = field.value || slider.defaultValue);
}
byId("controls").oninput = showNext;
window.onpageshow = showNext; // on going back, the browser restores the controls only after this script has run

buildPrompt();
if (heads.length) buildAttention();
else for (const element of document.querySelectorAll(".needs-attention")) element.hidden = true;
pin(pinned);

// The styles need to know how much of a narrow screen the prompt covers.
window.onresize = () => (document.documentElement.style = `--prompt-height: ${byId("prompt").offsetHeight}px`);
window.onresize();
