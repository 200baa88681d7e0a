// Sorting the tables, and fitting them to the window.

const LEAST_CODE_TABLE_PX = 600; // in a narrower table, the figures beside a block of code leave it too little room

function sortBy(header) {
  const body = header.closest("table").tBodies[0];
  const sign = header.getAttribute("aria-sort") === "descending" ? 1 : -1;
  for (const other of header.parentElement.cells) other.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const byName = new Intl.Collator("en", { numeric: true }).compare;
  const nameOf = (cell) => cell.dataset.path ?? cell.textContent;
  const compare = (a, b) => {
    if (!("value" in a.dataset)) return sign * byName(nameOf(a), nameOf(b));
    // An unknown figure is not zero: it comes last either way.
    if (a.dataset.value === "" || b.dataset.value === "") return (a.dataset.value === "") - (b.dataset.value === "");
    return sign * (a.dataset.value - b.dataset.value);
  };
  body.append(...[...body.rows].sort((a, b) => compare(a.cells[header.cellIndex], b.cells[header.cellIndex])));
  showMatches();
}

// Shows these rows, or the first of them in a long table.
function showRows(table, matching, isSearching) {
  const rows = [...table.tBodies[0].rows];
  const firstRows = "firstRows" in table.dataset ? Number(table.dataset.firstRows) : Infinity;
  const shown = new Set(matching.slice(0, isSearching ? Math.max(firstRows, 50) : firstRows));
  for (const row of rows) row.hidden = !shown.has(row);
  const more = table.closest(".table").querySelector(".more");
  if (more) {
    more.hidden = shown.size === matching.length;
    more.textContent = `Show all ${matching.length.toLocaleString("en")} rows`;
    more.dataset.printed = `${shown.size} of ${matching.length} rows are printed.`;
  }
  table.classList.toggle("reordered", matching.length < rows.length || table.querySelector("[aria-sort]") !== null);
  table.hidden = shown.size === 0;
  table.closest(".table").hidden = matching.length === 0;
}

// A table that is too wide for the window shows each row as a few lines, with every figure under its own label.
function fitTables() {
  const frames = [...document.querySelectorAll(".scroll")];
  const isTooWide = (frame) =>
    frame.scrollWidth > frame.clientWidth || (frame.clientWidth < LEAST_CODE_TABLE_PX && frame.querySelector(".code"));
  for (const frame of frames) frame.classList.remove("stacked");
  for (const frame of frames.filter(isTooWide)) frame.classList.add("stacked");
}

function startTables() {
  for (const table of document.querySelectorAll("table")) {
    const headers = [...table.tHead.rows[0].cells];
    for (const header of headers) {
      header.tabIndex = 0;
      header.addEventListener("click", () => sortBy(header));
      header.addEventListener("keydown", (event) => event.key === "Enter" && sortBy(header));
    }
    for (const cell of table.querySelectorAll("td")) cell.dataset.label = headers[cell.cellIndex].textContent;
    table.closest(".table").querySelector(".more")?.addEventListener("click", () => {
      delete table.dataset.firstRows;
      showMatches();
    });
  }
  addEventListener("resize", fitTables);
}
