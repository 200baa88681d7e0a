// Draws each figure to suit the window, the colour scheme, the paper or a saved picture.

const CHAR_PX = 7; // of plotly's labels, on average
const NARROW_PX = 560;
const PAPER_PX = 680; // fits A4 and Letter
const PICTURE_PX = 1000;
const LABELLED_ROW_PX = 46;
const LEGEND_ROW_PX = 20;
const LEGEND_KEY_PX = 48;
const TEXT_ON_WHITE = "#1c2128";
const BUTTONS = ["zoom2d", "pan2d", "zoomIn2d", "zoomOut2d", "resetScale2d"];
const FINGER_PX = 30;
const AFTER_TAP_MS = 100;
const FIGURE_ROOM_PX = 70; // beside a waterfall's longest bar

// A label is HTML, in which an entity such as `&lt;` is one character and must stay whole.
const charactersOf = (label) => label.match(/&#?\w+;|./gsu) ?? [];

function shortened(label, length) {
  const all = charactersOf(label);
  const kept = Math.floor((length - 1) / 2);
  return all.length <= length ? label : [...all.slice(0, kept), "…", ...all.slice(-kept)].join("");
}

const longestLinePx = (labels) =>
  CHAR_PX * Math.max(0, ...labels.flatMap((label) => label.split("<br>")).map((line) => charactersOf(line).length));

// The labels of a chart with a row for each name, from the axis's first row to its last.
function rowLabels({ data, layout }) {
  if (layout.yaxis.ticktext) return layout.yaxis.ticktext;
  if (!data.some((trace) => trace.orientation === "h")) return [];
  return layout.yaxis.categoryarray ?? [...new Set(data.flatMap((trace) => trace.y))];
}

// Labels beside the bars may take a quarter of the width. Longer ones go above their bars.
const needsLabelsAbove = (labels, width) => longestLinePx(labels) > width / (width < NARROW_PX ? 4 : 2.5);

function putLabelsAbove(layout, labels, width) {
  const chars = Math.floor(width / (CHAR_PX - 1));
  const above = layout.yaxis.autorange === "reversed" || layout.yaxis.range ? -0.25 : 0.25;
  const annotations = labels.map((label, row) => {
    const text = shortened(label.replaceAll("<br>", " "), chars);
    const place = { xref: "paper", x: 0, xanchor: "left", y: row + above, yanchor: "bottom", borderpad: 0 };
    return { ...place, text, showarrow: false, font: { size: 11 } };
  });
  layout.annotations = [...(layout.annotations ?? []), ...annotations];
  layout.height = Math.max(layout.height, 130 + LABELLED_ROW_PX * labels.length);
  layout.bargap ??= 0.5;
  Object.assign(layout.yaxis, { showticklabels: false, showgrid: false });
  layout.margin.t += 10;
}

// A narrow column has no room for its figure, so there each becomes a row.
function turnWaterfall(waterfall, layout) {
  Object.assign(waterfall, { x: waterfall.y, y: waterfall.x, orientation: "h", hoverinfo: "y+text" });
  Object.assign(layout, { xaxis: layout.yaxis, yaxis: { ...layout.xaxis, autorange: "reversed" } });
  layout.waterfallgap = 0.5;
  layout.margin.r = FIGURE_ROOM_PX;
}

// plotly's own label can be wider than a phone. It is hidden there, and its lines are shown in a box of the page's.
function showTapped(plot) {
  const lines = [...plot.querySelectorAll(".hovertext text")].flatMap((text) => {
    const own = text.querySelectorAll(".line");
    return [...(own.length ? own : [text])].map((line) => line.textContent);
  });
  Object.assign(document.getElementById("tapped"), { textContent: lines.join("\n"), hidden: !lines.length });
}

// plotly would otherwise draw its label again, which would bring the box back.
function hideTapped() {
  if (document.getElementById("tapped").hidden) return;
  document.querySelectorAll(".js-plotly-plot").forEach((plot) => Plotly.Fx.unhover(plot));
  document.getElementById("tapped").hidden = true;
}

const chartWidth = () => document.getElementById("results").clientWidth;

function stackPanels(layout) {
  layout.xaxis.domain = layout.xaxis2.domain = [0, 1];
  layout.yaxis.domain = [0.58, 1];
  layout.yaxis2.domain = [0, 0.42];
  layout.height *= 1.5;
}

// plotly sets a legend that needs several rows in columns as wide as its longest name.
function legendRows(data, width) {
  const names = data.filter((trace) => trace.name && trace.showlegend !== false).map((trace) => trace.name);
  if (CHAR_PX * names.join("").length + LEGEND_KEY_PX * names.length < width) return 1;
  return Math.ceil(names.length / Math.max(1, Math.floor(width / (longestLinePx(names) + LEGEND_KEY_PX))));
}

class Chart {
  constructor(element) {
    this.holder = element.querySelector(".plot");
    this.figure = JSON.parse(element.querySelector("script").textContent);
    // As a caption the title can wrap, and the toolbar never covers it.
    element.querySelector("figcaption").textContent = this.figure.layout.title.text;
    element.classList.toggle("timeline", "events" in this.figure);
  }

  async load() {
    if (this.figure.events) this.timeline = new Timeline(await unzipJson(this.figure.events));
  }

  fitted(width, textColour) {
    let layout = structuredClone({ ...this.figure.layout, title: { text: "" }, width });
    if (this.timeline) layout = this.timeline.layout(layout);
    layout.font.color = textColour;
    layout.margin.t = 30;
    layout.modebar = { bgcolor: "rgba(0,0,0,0)", color: "#7d8590", activecolor: textColour };
    const traces = structuredClone(this.figure.data ?? []);
    if (traces[0]?.type === "waterfall" && width < NARROW_PX) turnWaterfall(traces[0], layout);
    const labels = rowLabels({ data: traces, layout });
    const labelsAbove = needsLabelsAbove(labels, width);
    if (labelsAbove) putLabelsAbove(layout, labels, width);
    if (layout.xaxis2 && width < NARROW_PX) stackPanels(layout);
    const plotPx = width - (labelsAbove ? 0 : longestLinePx(labels));
    const data = this.timeline?.traces(plotPx, labelsAbove ? 0.5 : 0.8) ?? traces;
    layout.height += LEGEND_ROW_PX * (legendRows(data, plotPx) - 1);
    return { data, layout };
  }

  draw(width = chartWidth(), textColour = getComputedStyle(document.body).color) {
    const { data, layout } = this.fitted(width, textColour);
    // A finger on a chart scrolls the page, unless a tool was picked from the toolbar.
    const isTouch = matchMedia("(pointer: coarse)").matches || width < NARROW_PX;
    layout.dragmode = this.dragmode ?? (isTouch ? false : "zoom");
    const save = { name: "Save as PNG", icon: Plotly.Icons.camera, click: () => this.savePicture() };
    const isFirst = this.width === undefined;
    this.width = width;
    this.wasHidden = this.holder.parentElement.hidden;
    this.holder.classList.toggle("narrow", width < NARROW_PX);
    Plotly.react(this.holder, data, layout, {
      ...PRIVATE_CONFIG,
      displaylogo: false,
      displayModeBar: isTouch ? true : "hover",
      modeBarButtons: (this.buttons ??= [[save, ...BUTTONS]]),
      doubleClick: "reset",
      showTips: false,
    });
    if (isFirst) this.listen();
  }

  // A chart that was drawn while a search hid it could not measure its labels.
  isStale() {
    return this.width !== chartWidth() || (this.wasHidden && !this.holder.parentElement.hidden);
  }

  listen() {
    const labels = new MutationObserver(() => this.width < NARROW_PX && showTapped(this.holder));
    labels.observe(this.holder.querySelector(".hoverlayer"), { childList: true, subtree: true });
    if (this.timeline) this.holder.addEventListener("pointerup", (event) => this.showNearestBar(event), { capture: true });
    this.holder.on("plotly_relayout", (change) => {
      this.dragmode = change.dragmode ?? this.dragmode;
      if (!this.timeline || !Object.keys(change).some((key) => key.startsWith("xaxis."))) return;
      this.timeline.show(change["xaxis.autorange"] ? this.timeline.whole : this.holder.layout.xaxis.range);
      this.draw();
    });
    this.holder.on("plotly_restyle", () => {
      const hiddenParts = [...this.holder.data.keys()].filter((part) => this.holder.data[part].visible === "legendonly");
      if (this.timeline) this.timeline.hidden = new Set(hiddenParts);
    });
  }

  // Most of a timeline's bars are far smaller than a fingertip, so a tap picks the nearest.
  showNearestBar({ pointerType, clientX, clientY }) {
    const area = this.holder.querySelector(".nsewdrag").getBoundingClientRect();
    if (pointerType !== "touch" || clientX < area.left || clientY < area.top || clientY > area.bottom) return;
    const distanceTo = (box) =>
      Math.hypot(Math.max(box.left - clientX, clientX - box.right, 0), Math.max(box.top - clientY, clientY - box.bottom, 0));
    const shown = [...this.holder.data.keys()].filter((at) => this.holder.data[at].visible === true);
    let nearest = { distancePx: FINGER_PX };
    this.holder.querySelectorAll(".barlayer .trace").forEach((trace, at) => {
      trace.querySelectorAll(".point path").forEach((bar, pointNumber) => {
        const distancePx = distanceTo(bar.getBoundingClientRect());
        if (distancePx < nearest.distancePx) nearest = { distancePx, curveNumber: shown[at], pointNumber };
      });
    });
    // After plotly's own answer to the tap, which would take this one away.
    if ("pointNumber" in nearest) setTimeout(() => Plotly.Fx.hover(this.holder, [nearest]), AFTER_TAP_MS);
  }

  // Dark on white whatever the colour scheme, with its title, and zoomed as on the screen.
  savePicture() {
    const { data, layout } = this.fitted(PICTURE_PX, TEXT_ON_WHITE);
    const { title } = this.figure.layout;
    Object.assign(layout, { title: { ...title, x: 0.01 }, paper_bgcolor: "#fff" });
    layout.margin.t += 15;
    for (const [name, axis] of Object.entries(this.holder.layout)) {
      if (/^[xy]axis/.test(name) && axis.autorange === false) Object.assign(layout[name], { range: axis.range, autorange: false });
    }
    data.forEach((trace, at) => (trace.visible = this.holder.data[at].visible));
    const size = { width: layout.width, height: layout.height, scale: 2 };
    return Plotly.downloadImage({ data, layout }, { ...size, format: "png", filename: title.text });
  }
}

async function startCharts() {
  const charts = [...document.querySelectorAll("figure")].map((element) => new Chart(element));
  await Promise.all(charts.map((chart) => chart.load()));
  const drawAll = () => charts.forEach((chart) => chart.draw());
  addEventListener("scroll", hideTapped);
  let isPrinting = false;
  addEventListener("beforeprint", () => {
    isPrinting = true;
    charts.forEach((chart) => chart.draw(PAPER_PX, TEXT_ON_WHITE));
  });
  addEventListener("afterprint", () => {
    isPrinting = false;
    drawAll();
  });
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => isPrinting || drawAll());
  for (const chart of charts) {
    await new Promise((resolve) => setTimeout(resolve)); // so that the page can be read and scrolled meanwhile
    chart.draw();
  }
  const main = document.querySelector("main");
  new ResizeObserver(() => {
    if (!isPrinting && charts.some((chart) => chart.isStale())) requestAnimationFrame(drawAll);
  }).observe(main);
  main.classList.add("drawn");
}
