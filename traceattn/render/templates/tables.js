// Sorting, searching, and fitting the tables to the window.

const searchBox = document.getElementById("search");
const searchedWords = () => (searchBox?.value ?? "").toLowerCase().split(/\s+/).filter(Boolean);

function sortBy(header) {
  const body = header.closest("table").tBodies[0];
  const sign = header.getAttribute("aria-sort") === "descending" ? 1 : -1;
  for (const other of header.parentElement.cells) other.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const byName = new Intl.Collator("en", { numeric: true }).compare;
  const compare = (a, b) => {
    if (!("value" in a.dataset)) return sign * byName(a.textContent, b.textContent);
    // An unknown figure is not zero: it comes last either way.
    if (a.dataset.value === "" || b.dataset.value === "") return (a.dataset.value === "") - (b.dataset.value === "");
    return sign * (a.dataset.value - b.dataset.value);
  };
  body.append(...[...body.rows].sort((a, b) => compare(a.cells[header.cellIndex], b.cells[header.cellIndex])));
  showRows();
}

function matches(element, words) {
  element.searchedText ??= element.textContent.toLowerCase();
  return words.every((word) => element.searchedText.includes(word));
}

// Shows the rows that match, or the first of them in a long table, and returns how many match.
function showRowsOf(table, words) {
  const rows = [...table.tBodies[0].rows];
  const matching = rows.filter((row) => matches(row, words));
  const firstRows = "firstRows" in table.dataset ? Number(table.dataset.firstRows) : Infinity;
  const shown = new Set(matching.slice(0, words.length ? Math.max(firstRows, 50) : firstRows));
  for (const row of rows) row.hidden = !shown.has(row);
  const more = table.closest(".table").querySelector(".more");
  if (more) {
    more.hidden = shown.size === matching.length;
    more.textContent = `Show all ${matching.length.toLocaleString("en")} rows`;
    more.dataset.printed = `${shown.size} of ${matching.length} rows are printed.`;
  }
  table.hidden = shown.size === 0;
  table.closest(".table").hidden = matching.length === 0;
  return matching.length;
}

function showRows() {
  const words = searchedWords();
  let found = 0;
  for (const section of document.querySelectorAll("#details section")) {
    const sentences = [...section.querySelectorAll(":scope > p, li")];
    for (const sentence of sentences) sentence.hidden = !matches(sentence, words);
    let inSection = sentences.filter((sentence) => !sentence.hidden).length;
    for (const table of section.querySelectorAll("table")) inSection += showRowsOf(table, words);
    section.hidden = inSection === 0;
    found += inSection;
  }
  const outcome = found ? `${found.toLocaleString("en")} ${found === 1 ? "match" : "matches"}.` : `Nothing matches “${searchBox?.value.trim()}”.`;
  if (searchBox) document.getElementById("found").textContent = words.length ? outcome : "";
  fitTables();
}

// A table that is too wide for the window shows each row as a few lines, with every figure under its own label.
function fitTables() {
  const frames = [...document.querySelectorAll(".scroll")];
  for (const frame of frames) frame.classList.remove("stacked");
  for (const frame of frames.filter((one) => one.scrollWidth > one.clientWidth)) frame.classList.add("stacked");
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
      showRows();
    });
  }
  searchBox?.addEventListener("input", showRows);
  addEventListener("resize", fitTables);
  showRows();
}
