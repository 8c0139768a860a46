"use strict";
// The data holds users' names and source lines, so it only ever becomes text nodes.
const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const PANES = ["python", "fx", "ir", "code"];

let graph = data.graphs[0];
let view = "buffers"; // or one of the graph's texts
let chosen = new Set(); // the origins that are lit
const originsOf = new WeakMap(); // of each line and step

function element(tag, className, text) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  if (text !== undefined) made.textContent = text;
  return made;
}

// Listings

const words = (list) => `\\b(?:${list.split(" ").join("|")})\\b`;
const TOKENS = new RegExp(
  [
    String.raw`(?<comment>(?:^|\s\s)(?:#|//) .*)`,
    `(?<string>"[^"]*")`,
    `(?<keyword>${words(
      "def return lambda if else for in while with del const constexpr auto extern namespace " +
        "graph input program kernel nest stage loop plan buffer local release call yield " +
        "combiner load store reduce scan constant",
    )})`,
    `(?<type>${words("[fiu]64 [fiu]32 b?f16 bool int Vec")})`,
    String.raw`(?<number>(?<![\w%.])\d+(?:\.\d*)?(?:e[+-]?\d+)?f?\b)`,
  ].join("|"),
  "g",
);

function appendColoured(row, text) {
  let end = 0;
  for (const match of text.matchAll(TOKENS)) {
    const kind = Object.keys(match.groups).find((name) => match.groups[name]);
    row.append(text.slice(end, match.index), element("span", kind, match[0]));
    end = match.index + match[0].length;
  }
  row.append(text.slice(end));
}

function lineElement(text, origins, number) {
  const row = element("div", "line");
  const code = text.trimStart();
  row.style.setProperty("--indent", text.length - code.length);
  appendColoured(row, code);
  if (number) row.dataset.number = number;
  if (origins.length) {
    row.classList.add("linked");
    const place = graph.places[origins[0]];
    if (place !== null) row.style.setProperty("--hue", (215 + 137.5 * place) % 360);
    originsOf.set(row, origins);
  }
  return row;
}

function fill(pane, listings, originsFor = (origin) => [origin]) {
  byId(pane).replaceChildren();
  for (const { title, lines } of listings) {
    const box = element("div", "listing");
    if (title) box.append(element("h3", "", title));
    for (const [text, link, number] of lines) {
      box.append(lineElement(text, link === null ? [] : originsFor(link), number));
    }
    byId(pane).append(box);
  }
}

// The steps from left to right, and under them each buffer from its first use to its last

const COLUMN = 400, BOX = 290, BOX_HEIGHT = 44, TOP = 12, LANE = 27, BAR = 19, CHARACTER = 6.7;

function shape(parent, tag, attributes, text) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  if (text !== undefined) made.textContent = text;
  parent.append(made);
  return made;
}

function clipped(text, width) {
  const room = Math.max(Math.floor(width / CHARACTER), 2);
  return text.length <= room ? text : text.slice(0, room - 1) + "…";
}

function drawStep(svg, step, x) {
  const group = shape(svg, "g", { class: `step ${step.kind}` });
  shape(group, "title", {}, `${step.name}\n${step.note}`);
  shape(group, "rect", { x, y: TOP, width: BOX, height: BOX_HEIGHT, rx: 7 });
  shape(group, "text", { x: x + 10, y: TOP + 14, class: "name" }, clipped(step.name, BOX - 20));
  shape(group, "text", { x: x + 10, y: TOP + 31, class: "faint" }, clipped(step.note, BOX - 20));
  originsOf.set(group, step.origins);
}

// Arrows meet a step from its edges inwards: reads on the left, and writes on the right. Buffers
// that go to near steps come first, and those of one step alone last, so that few arrows cross.
function bars() {
  const all = graph.buffers.map((buffer) => {
    const arrows = ["reads", "writes"].flatMap((use) => buffer[use].map((step) => ({ use, step })));
    const steps = arrows.map(({ step }) => step);
    return { buffer, arrows, reach: Math.max(...steps) - Math.min(...steps) };
  });
  const links = all.filter(({ reach }) => reach).sort((a, b) => a.reach - b.reach);
  const ends = all.filter(({ reach }) => !reach);
  const sides = {};
  for (const arrow of [...links, ...ends].flatMap(({ arrows }) => arrows)) {
    (sides[`${arrow.step} ${arrow.use}`] ??= []).push(arrow);
  }
  for (const side of Object.values(sides)) {
    side.forEach((arrow, order) => {
      const inwards = 18 + order * Math.min(20, (BOX / 2 - 24) / side.length);
      arrow.x = arrow.step * COLUMN + (arrow.use === "reads" ? inwards : BOX - inwards);
    });
  }
  const lanes = [];
  for (const bar of [...ends.reverse(), ...links]) {
    const { buffer, arrows } = bar;
    const xs = arrows.map(({ x }) => x);
    const label = CHARACTER * (buffer.name.length + buffer.shape.length + 1) + 18;
    const missing = Math.max(label - (Math.max(...xs) - Math.min(...xs) + 24), 0);
    const leftwards = bar.reach ? 0.5 : buffer.reads.length ? 0 : 1;
    bar.left = Math.min(...xs) - 12 - missing * leftwards;
    bar.right = Math.max(...xs) + 12 + missing * (1 - leftwards);
    const isClear = (other) => other.right + 6 <= bar.left || bar.right + 6 <= other.left;
    let lane = lanes.findIndex((others) => others.every(isClear));
    if (lane < 0) lane = lanes.push([]) - 1;
    lanes[lane].push(bar);
    bar.y = TOP + BOX_HEIGHT + 18 + lane * LANE;
  }
  return all;
}

function drawBuffer(svg, under, { buffer, arrows, left, right, y }) {
  const group = shape(svg, "g", { class: `buffer ${buffer.kind}` });
  shape(group, "title", {}, `${buffer.kind} ${buffer.name}: ${buffer.shape}`);
  shape(group, "rect", { x: left, y, width: right - left, height: BAR, rx: BAR / 2 });
  const label = shape(group, "text", { x: left + 9, y: y + BAR / 2 + 1 }, `${buffer.name} `);
  shape(label, "tspan", { class: "faint" }, buffer.shape);
  for (const { x, use } of arrows) {
    const [from, to] = use === "reads" ? [y, TOP + BOX_HEIGHT + 1] : [TOP + BOX_HEIGHT, y - 1];
    const back = use === "reads" ? 5 : -5;
    const d = `M${x} ${from}V${to}m-3.5 ${back}l3.5 ${-back}l3.5 ${back}`;
    shape(under, "path", { d, class: buffer.kind });
    if (use === "reads") shape(group, "circle", { cx: x, cy: y, r: 2.5 });
  }
}

function drawFlow() {
  const svg = byId("flow");
  svg.replaceChildren();
  const under = shape(svg, "g", {});
  graph.steps.forEach((step, number) => drawStep(svg, step, number * COLUMN));
  let [left, right, bottom] = [0, Math.max(graph.steps.length - 1, 0) * COLUMN + BOX, TOP + BOX_HEIGHT];
  for (const bar of bars()) {
    drawBuffer(svg, under, bar);
    left = Math.min(left, bar.left);
    right = Math.max(right, bar.right);
    bottom = Math.max(bottom, bar.y + BAR);
  }
  const [width, height] = [right - left + 2 * TOP, bottom + TOP];
  svg.setAttribute("viewBox", `${left - TOP} 0 ${width} ${height}`);
  svg.setAttribute("width", width);
  svg.setAttribute("height", height);
}

// Lighting up

function light(clicked) {
  for (const each of document.querySelectorAll(".linked, .step")) {
    each.classList.toggle("lit", originsOf.get(each).some((origin) => chosen.has(origin)));
  }
  for (const pane of PANES.map(byId)) {
    const first = pane.querySelector(".lit");
    if (!first || pane.contains(clicked)) continue;
    const from = first.offsetTop - pane.scrollTop;
    if (from < 24 || from > pane.clientHeight * 0.75) {
      pane.scrollTop = first.offsetTop - pane.clientHeight / 4;
    }
  }
  const [overview, step] = [byId("overview"), document.querySelector(".step.lit")];
  if (step && !overview.contains(clicked)) {
    const offset = step.getBoundingClientRect().left - overview.getBoundingClientRect().left;
    overview.scrollLeft += offset - (overview.clientWidth - BOX) / 2;
  }
}

document.addEventListener("click", ({ target }) => {
  if (!target.closest(".pane, #flow")) return;
  chosen = new Set(originsOf.get(target.closest(".linked, .step")) ?? []);
  light(target);
});

// Controls

function switches(nav, labels, onChoice) {
  const buttons = labels.map((label) => element("button", "", label));
  const choose = (number) => {
    buttons.forEach((button, each) => button.setAttribute("aria-pressed", each === number));
    onChoice(number);
  };
  buttons.forEach((button, number) => button.addEventListener("click", () => choose(number)));
  byId(nav).append(...buttons);
  choose(0);
}

function showRewrite() {
  fill("fx", graph.fx[byId("rewrite").selectedIndex][1]);
  showStage();
}

function showStage() {
  fill("ir", graph.ir[byId("stage").value]);
  light(null);
}

function showView() {
  byId("text").hidden = view === "buffers";
  byId("text").textContent = graph.views[view] || "There is nothing to tell of this graph.";
}

function showGraph(number) {
  graph = data.graphs[number];
  chosen = new Set();
  byId("summary").textContent = graph.summary;
  showView();
  const atPlace = [];
  graph.places.forEach((place, origin) => place === null || (atPlace[place] ??= []).push(origin));
  fill("python", graph.python, (place) => atPlace[place]);
  byId("rewrite").replaceChildren(...graph.fx.map(([name]) => element("option", "", name)));
  byId("rewrite").selectedIndex = graph.fx.length - 1;
  fill("fx", graph.fx.at(-1)[1]);
  fill("code", graph.code);
  drawFlow();
  showStage();
}

document.title = `${data.title} · subgraph_lower`;
byId("title").textContent = data.title;
const stages = Object.keys(graph.ir);
byId("stage").append(...stages.map((stage) => element("option", "", stage)));
byId("stage").value = stages.at(-1);
byId("rewrite").addEventListener("change", showRewrite);
byId("stage").addEventListener("change", showStage);
switches("graphs", data.graphs.map(({ name }) => name), showGraph);
const views = [view, ...Object.keys(graph.views)];
switches("views", views, (number) => {
  view = views[number];
  showView();
});
