"use strict";

function drawFigures() {
  const color = getComputedStyle(document.body).color;
  for (const holder of document.querySelectorAll(".plot")) {
    holder.figure ??= JSON.parse(holder.querySelector("script").textContent);
    const { data, layout } = holder.figure;
    // In a narrow window the legend becomes one column.
    const legendRows = holder.clientWidth < 520 ? data.filter((trace) => trace.showlegend !== false).length : 0;
    const themed = { ...layout, height: layout.height + 18 * legendRows, font: { ...layout.font, color } };
    Plotly.react(holder, data, themed, { responsive: true, displaylogo: false });
  }
}

function sortBy(header) {
  const body = header.closest("table").tBodies[0];
  const sign = header.getAttribute("aria-sort") === "descending" ? 1 : -1;
  for (const other of header.parentElement.cells) other.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const compare = (a, b) =>
    "value" in a.dataset ? a.dataset.value - b.dataset.value : a.textContent.localeCompare(b.textContent, "en", { numeric: true });
  body.append(...[...body.rows].sort((a, b) => sign * compare(a.cells[header.cellIndex], b.cells[header.cellIndex])));
}

for (const header of document.querySelectorAll("th")) {
  header.tabIndex = 0;
  header.addEventListener("click", () => sortBy(header));
  header.addEventListener("keydown", (event) => event.key === "Enter" && sortBy(header));
}

document.getElementById("search").addEventListener("input", (event) => {
  const wanted = event.target.value.toLowerCase();
  const lacks = (element) => !element.textContent.toLowerCase().includes(wanted);
  for (const row of document.querySelectorAll("#details tbody tr")) row.hidden = lacks(row);
  for (const section of document.querySelectorAll("#details section")) section.hidden = lacks(section);
});

drawFigures();
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawFigures);
