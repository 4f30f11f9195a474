// Draws the charts, and the timeline of whichever step is chosen. `report` is the data from page.py.
"use strict";

const SEGMENTS = ["optimizer", "before_forward", "no_grad", "waiting", "forward", "waiting", "backward", "waiting"];
const NAMES = {
  optimizer: "optimizer",
  before_forward: "before forward",
  no_grad: "passes under no_grad",
  forward: "forward",
  backward: "backward",
  waiting: "waiting for peers or the wire",
  bucket: "bucket in flight",
};
const BUCKET_ROWS = 4;
const OPTIONS = { responsive: true, displayModeBar: false };
const byId = (id) => document.getElementById(id);
const total = (lane) => lane.slice(1).reduce((sum, time) => sum + time, 0);
const ms = (time) => `${time.toLocaleString("en", { maximumFractionDigits: Math.abs(time) < 20 ? 2 : 0 })} ms`;
const grouped = (step) => step.toLocaleString("en");
let shown = report.first;

// A responsive chart takes its height from its element when the window is resized, so the element needs one.
function plot(id, data, layout) {
  byId(id).style.height = `${layout.height}px`;
  return Plotly.react(id, data, layout, OPTIONS);
}

// All ranks leave a step together, so lanes are lined up at its end. That needs no common clock.
function phaseBars(lane, end, y, width) {
  let start = end - total(lane);
  return SEGMENTS.map((kind, position) => {
    const length = lane[position + 1];
    start += length;
    return { kind, y, width, start: start - length, length, hover: `rank ${lane[0]}: ${NAMES[kind]}, ${ms(length)}` };
  }).filter((bar) => bar.length > 0);
}

function bucketBars(attempt, step, position, end) {
  const lane = step.lanes[position];
  const shift = end - total(lane);
  const freeFrom = Array(BUCKET_ROWS).fill(-Infinity);
  const timings = [...(step.buckets[position] ?? [])].sort((one, other) => one[3] - other[3]);
  const bars = timings.map(([index, last, ready, started, finished]) => {
    // Buckets that are in flight together get rows of their own.
    const free = freeFrom.findIndex((moment) => moment <= started + 0.02);
    const row = free < 0 ? freeFrom.indexOf(Math.min(...freeFrom)) : free;
    freeFrom[row] = finished;
    const hover = [
      `<b>rank ${lane[0]}, bucket ${index}</b>`,
      `ready at ${ms(ready + shift)}, in flight from ${ms(started + shift)} to ${ms(finished + shift)}`,
      attempt.plans[step.plan]?.[index],
      `last to come: ${attempt.names[last]}`,
    ].filter(Boolean).join("<br>");
    const length = Math.max(finished - started, end / 250); // wide enough to point at
    return { kind: "bucket", row, start: Math.min(started + shift, end - length), length, hover, text: `${index}` };
  });
  const width = 0.36 / (1 + Math.max(0, ...bars.map((bar) => bar.row)));
  return bars.map((bar) => ({ ...bar, width, y: position + width * (bar.row + 0.5) }));
}

function draw(id, bars, height, yaxis, thin = false, annotations = []) {
  const data = Object.entries(NAMES).map(([kind, name]) => {
    const column = (field) => bars.filter((bar) => bar.kind === kind).map((bar) => bar[field] ?? "");
    return {
      type: "bar", orientation: "h", name, hoverinfo: "text", hovertext: column("hover"),
      y: column("y"), width: column("width"), base: column("start"), x: column("length"), text: column("text"),
      textposition: "inside", insidetextanchor: "middle", textangle: 0, textfont: { color: "white", size: 10 },
      marker: { color: report.colors[kind], line: { color: "white", width: thin ? 0 : 0.6 } },
    };
  });
  const layout = structuredClone(report.layout);
  Object.assign(layout, { height, annotations, barmode: "overlay", uniformtext: { mode: "hide", minsize: 8 } });
  Object.assign(layout.xaxis, { title: { text: "ms into the step" }, rangemode: "tozero" });
  Object.assign(layout.yaxis, { showgrid: false }, yaxis);
  if (thin) {
    // Thin lanes overlap on the screen. With earlier phases on top, a late rank sticks out.
    data.reverse();
    layout.legend.traceorder = "reversed";
  }
  return plot(id, data.filter((trace) => trace.x.length), layout);
}

function drawStep(attempt, step) {
  const end = Math.max(...(step.all ?? step.lanes).map(total));
  const bars = step.lanes.flatMap((lane, position) => [
    ...phaseBars(lane, end, position - 0.2, 0.36),
    ...bucketBars(attempt, step, position, end),
  ]);
  const lanes = step.lanes.length;
  const ticktext = step.lanes.map(([rank]) => (attempt.late.includes(rank) ? `<b>rank ${rank} (late)</b> ` : `rank ${rank} `));
  const axis = { tickvals: [...step.lanes.keys()], ticktext, range: [lanes - 0.5, -0.5] };
  const drawn = [draw("timeline", bars, Math.max(260, 80 + lanes * (lanes <= 4 ? 80 : 46)), axis)];
  byId("overview").hidden = !step.all;
  if (step.all) {
    const waited = (lane) => lane[4] + lane[6] + lane[8];
    const last = step.all.reduce((one, other) => (waited(other) < waited(one) ? other : one));
    const width = (lane) => (lane === last ? Math.max(1, step.all.length / 128) : 1);
    const thin = step.all.flatMap((lane) => phaseBars(lane, end, lane[0], width(lane)));
    const ranks = { title: { text: "rank" }, range: [step.all.at(-1)[0] + 0.5, -0.5] };
    const name = { x: end - last[8], y: last[0], text: `rank ${last[0]}`, ax: -40, ay: -24, bgcolor: "white" };
    drawn.push(draw("all-ranks", thin, 80 + Math.min(10 * step.all.length, 400), ranks, true, [name]));
  }
  return drawn;
}

// Every step on the page as [attempt, step], in the order in which the job made them.
const STEPS = Object.entries(report.attempts).flatMap(([number, { steps }]) =>
  Object.keys(steps).map(Number).sort((one, other) => one - other).map((step) => [Number(number), step]),
);

// A job that resumed from a checkpoint made some steps twice. Then the one in this attempt is preferred.
function nearest(attempt, wanted) {
  const distance = ([number, step]) => Math.abs(step - wanted) + (number === attempt ? 0 : 0.5);
  return STEPS.reduce((best, each) => (distance(each) < distance(best) ? each : best));
}

function say(message, isInvalid = false) {
  Object.assign(byId("step-message"), { textContent: message, hidden: !message });
  byId("step-number").setAttribute("aria-invalid", isInvalid);
}

// Shows this step, or the nearest one that is on the page.
async function show(wantedAttempt, wanted) {
  shown = nearest(wantedAttempt, wanted);
  const [number, chosen] = shown;
  const attempt = report.attempts[number];
  const step = attempt.steps[chosen];
  say(chosen === wanted ? "" : `Step ${grouped(wanted)} is not on this page. This is the nearest step that is.`);
  const within = document.body.dataset.restarted ? `, in attempt ${number}` : "";
  byId("step-title").textContent = `Step ${grouped(chosen)}${within}: ${step.length}`;
  byId("step-number").value = grouped(chosen);
  byId("step-ranks").textContent = [step.absent, attempt.renumbered].filter(Boolean).join(" ");
  byId("no-buckets").hidden = step.buckets.length > 0;
  for (const row of document.querySelectorAll("#slowest tr[data-step]")) {
    row.classList.toggle("chosen", row.dataset.step === `${number}:${chosen}`);
  }
  const mark = { type: "line", yref: "paper", y0: 0, y1: 1, x0: chosen, x1: chosen, line: { dash: "dot", width: 1 } };
  const marked = Object.entries(report.figures)
    .filter(([, figure]) => "attempt" in figure)
    .map(([id, figure]) => Plotly.relayout(id, { shapes: [...figure.layout.shapes, ...(figure.attempt === number ? [mark] : [])] }));
  await Promise.all([...drawStep(attempt, step), ...marked]);
  document.body.dataset.drawn = `${number}:${chosen}`;
}

async function choose(number, step) {
  await show(number, step);
  byId("step").scrollIntoView({ block: "nearest" });
}

function showTyped(text) {
  // Digits, which may be in groups of three: "1000", "1,000" or "1 000".
  if (/^(\d{1,15}|\d{1,3}([,_\s]\d{3}){1,4})$/.test(text)) return show(shown[0], Number(text.replace(/\D/g, "")));
  say("That is not a step number. Type a whole number, such as 1,000.", true);
}

function move(by) {
  const next = STEPS[STEPS.indexOf(shown) + by];
  if (next) show(...next);
}

async function start() {
  for (const [id, figure] of Object.entries(report.figures)) {
    const chart = await plot(id, figure.data, structuredClone(figure.layout));
    if ("attempt" in figure) chart.on("plotly_click", ({ points }) => choose(figure.attempt, points[0].x));
  }
  for (const row of document.querySelectorAll("#slowest tr[data-step]")) {
    row.onclick = () => choose(...row.dataset.step.split(":").map(Number));
  }
  byId("step-number").onchange = ({ target }) => showTyped(target.value.trim());
  byId("previous").onclick = () => move(-1);
  byId("next").onclick = () => move(1);
  await show(...shown);
}

start();
