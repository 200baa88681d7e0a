// The timeline is drawn anew for each zoom. An event that is wide enough to see is a bar of its own. Narrower ones are
// pooled into columns of a few pixels, whose height is the share of that time in which they ran. So the coloured area
// is always to scale, and the number of bars depends on the window's width alone.

const COLUMN_PX = 3;
const MARK_PX = 2;
const EDGE_FROM_PX = 8;
const EDGE_COLOUR = "rgba(0, 0, 0, 0.35)"; // between wide bars. In the background's colour it would look like a gap.
const NAME_FROM_PX = 50;
const NS_PER_MS = 1e6;

function unzipJson(base64) {
  const bytes = Uint8Array.from(atob(base64), (char) => char.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

function unpackLane(lane) {
  let startNs = 0;
  return lane.describedBy.map((at, index) => {
    startNs += lane.sincePreviousNs[index];
    const [part, ...lines] = lane.descriptions[at];
    const ms = lane.durationNs[index] / NS_PER_MS;
    const start = startNs / NS_PER_MS;
    return { start, end: start + ms, ms, part, lines, count: lane.count ? lane.count[index] : 1 };
  });
}

function formatDuration(ms) {
  const write = (value) => value.toLocaleString("en", { maximumSignificantDigits: 3 });
  return ms < 1 ? `${write(ms * 1000)} µs` : `${write(ms)} ms`;
}

// A bar has a part, a start and an end in ms, and a floor and a height as shares of its lane. For its hover, it has
// the count and the time of the events that it stands for, and the longest of them.
function wholeBar(event, [from, to]) {
  const [start, end] = [Math.max(event.start, from), Math.min(event.end, to)];
  return { part: event.part, start, end, floor: 0, height: 1, count: event.count, ms: event.ms, longest: event };
}

function addToPool(pool, event) {
  pool.count += event.count;
  pool.ms += event.ms;
  if (event.ms > pool.longest.ms) pool.longest = event;
}

function marks(events, range, msPerPx) {
  const bars = [];
  for (const event of events) {
    const last = bars.at(-1);
    if (last && event.end <= last.end) addToPool(last, event);
    else bars.push(wholeBar({ ...event, end: Math.max(event.end, event.start + MARK_PX * msPerPx) }, range));
  }
  return bars;
}

function barsToScale(events, range, msPerPx) {
  const columnMs = COLUMN_PX * msPerPx;
  const columnAt = (time) => Math.floor((time - range[0]) / columnMs);
  const columns = new Map();
  const bars = [];
  for (const event of events.filter((one) => one.ms < columnMs)) {
    for (let at = columnAt(event.start); at <= columnAt(event.end); at++) {
      const start = range[0] + at * columnMs;
      if (!columns.has(at)) columns.set(at, { start, end: start + columnMs, pools: new Map() });
      const { end, pools } = columns.get(at);
      if (!pools.has(event.part)) pools.set(event.part, { part: event.part, count: 0, ms: 0, filled: 0, longest: event });
      addToPool(pools.get(event.part), event);
      pools.get(event.part).filled += Math.min(event.end, end) - Math.max(event.start, start);
    }
  }
  for (const event of events.filter((one) => one.ms >= columnMs)) {
    bars.push(wholeBar(event, range));
    // The columns in which it begins and ends keep only the rest of their width.
    const [before, after] = [columns.get(columnAt(event.start)), columns.get(columnAt(event.end))];
    if (before && event.start > before.start) before.end = Math.min(before.end, event.start);
    if (after && event.end < after.end) after.start = Math.max(after.start, event.end);
  }
  return [...bars, ...[...columns.values()].flatMap(stackPools)];
}

function stackPools({ start, end, pools }) {
  const inOrder = [...pools.values()].sort((a, b) => a.part - b.part);
  // Streams or threads that run side by side can fill more than the whole column.
  const whole = Math.max(end - start, inOrder.reduce((sum, pool) => sum + pool.filled, 0));
  let floor = 0;
  return inOrder.map((pool) => {
    const bar = { ...pool, start, end, floor, height: pool.filled / whole };
    floor += bar.height;
    return bar;
  });
}

class Timeline {
  constructor({ lanes, parts, lines }) {
    Object.assign(this, { parts, lines, hidden: new Set() });
    this.lanes = lanes.map((lane) => ({ title: lane.title, isMarks: lane.isMarks, events: unpackLane(lane) }));
    const events = this.lanes.flatMap((lane) => lane.events);
    const end = events.reduce((latest, event) => Math.max(latest, event.end), 1 / NS_PER_MS);
    this.whole = [events.reduce((earliest, event) => Math.min(earliest, event.start), 0), end];
    this.range = this.whole;
  }

  // Zooming out and panning stop at the step's ends.
  show([from, to]) {
    const [first, last] = this.whole;
    const length = Math.min(to - from, last - first);
    const start = Math.max(first, Math.min(from, last - length));
    this.range = [start, start + length];
  }

  layout(layout) {
    const tickvals = this.lanes.map((_, row) => row);
    const ticktext = this.lanes.map((lane) => lane.title);
    const rows = { tickvals, ticktext, range: [tickvals.length - 0.5, -0.5], autorange: false };
    const xaxis = { ...layout.xaxis, range: [...this.range], autorange: false };
    return { ...layout, bargap: 0, xaxis, yaxis: { ...layout.yaxis, ...rows, showgrid: false, zeroline: false } };
  }

  // One trace for each part. `thickness` is a lane's share of its row.
  traces(widthPx, thickness) {
    const [from, to] = this.range;
    const msPerPx = (to - from) / widthPx;
    const bars = this.lanes.flatMap((lane, row) => {
      const visible = lane.events.filter((event) => event.end >= from && event.start <= to);
      return (lane.isMarks ? marks : barsToScale)(visible, this.range, msPerPx).map((bar) => ({ ...bar, row }));
    });
    return this.parts.map(({ name, colour }, part) => {
      const own = bars.filter((bar) => bar.part === part && bar.height > 0);
      const widthsPx = own.map((bar) => (bar.end - bar.start) / msPerPx);
      return {
        type: "bar",
        orientation: "h",
        name,
        visible: this.hidden.has(part) ? "legendonly" : true,
        // A trace without any point would lose its place in the legend.
        y: own.length ? own.map((bar) => bar.row + thickness * (0.5 - bar.floor - bar.height / 2)) : [null],
        x: own.length ? own.map((bar) => bar.end - bar.start) : [null],
        base: own.map((bar) => bar.start),
        width: own.map((bar) => thickness * bar.height),
        marker: { color: colour, line: { color: EDGE_COLOUR, width: widthsPx.map((px) => (px < EDGE_FROM_PX ? 0 : 0.5)) } },
        text: own.map((bar, at) => this.nameWithin(bar, widthsPx[at])),
        textposition: "inside",
        insidetextanchor: "start",
        textangle: 0,
        textfont: { size: 11 },
        customdata: own.map((bar) => this.hover(bar)),
        hovertemplate: "%{customdata}<extra></extra>",
      };
    });
  }

  nameWithin(bar, widthPx) {
    if (widthPx < NAME_FROM_PX) return "";
    const name = charactersOf(this.lines[bar.longest.lines[0]]);
    const chars = Math.floor(widthPx / CHAR_PX);
    return (name.length <= chars ? name : [...name.slice(0, chars - 1), "…"]).join("");
  }

  hover({ count, ms, longest, part }) {
    const [name, ...facts] = longest.lines.map((line) => this.lines[line]);
    const time = [formatDuration(ms), this.parts[part].name].filter((text) => text !== name).join(", ");
    const heading = count === 1 ? time : `${time}, in ${count.toLocaleString("en")} events. The longest:`;
    return [heading, `<b>${name}</b>`, ...facts].join("<br>");
  }
}
