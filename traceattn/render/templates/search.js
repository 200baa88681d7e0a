// The search, which hides all that does not match, and the contents list.

const searchBox = document.getElementById("search");
const parts = [...document.querySelectorAll("#results > :is(section, figure)")];
const titleOf = (part) => part.querySelector("h3, figcaption");

// With a space between cells, and without the words on buttons.
function textOf(element) {
  if (!element) return "";
  const pieces = element.querySelectorAll("td, th");
  const own = () => [...element.childNodes].map((node) => (node.querySelector?.("pre") ?? node).textContent);
  return (element.searchedText ??= (pieces.length ? [...pieces].map(textOf) : own()).join(" ").toLowerCase());
}

const holds = (element, words) => words.every((word) => textOf(element).includes(word));

// The rows that hold the words. Only if none does may a column's heading stand for all of them, or "attention" would
// find every kernel in the table that has such a column.
function matchingRows(table, words) {
  const rows = [...table.tBodies[0].rows];
  const found = rows.filter((row) => holds(row, words));
  return !found.length && [...table.tHead.rows[0].cells].some((heading) => holds(heading, words)) ? rows : found;
}

// Returns how many rows, sentences and blocks of code match. A word in the title counts for all of them.
function showMatchesIn(part, words) {
  const wanted = words.filter((word) => !holds(titleOf(part), [word]));
  if (part.matches("figure")) return Number(!wanted.length);
  const texts = [...part.querySelectorAll(":scope > p, :scope > .code, li")];
  for (const text of texts) text.hidden = !holds(text, wanted);
  let found = texts.filter((text) => !text.hidden).length;
  for (const table of part.querySelectorAll("table")) {
    const rows = matchingRows(table, wanted);
    showRows(table, rows, words.length > 0);
    found += rows.length;
  }
  return found;
}

function showMatches() {
  const query = searchBox.value.trim();
  const words = query.toLowerCase().split(/\s+/).filter(Boolean);
  let found = 0;
  for (const part of parts) {
    const inPart = showMatchesIn(part, words);
    part.hidden = inPart === 0;
    found += inPart;
  }
  const outcome = found ? `${found.toLocaleString("en")} ${found === 1 ? "match" : "matches"}.` : `Nothing matches “${query}”.`;
  document.getElementById("found").textContent = query && outcome;
  const textContent = `This page is filtered: it shows only what matches the search “${query}”.`;
  Object.assign(document.getElementById("filtered"), { textContent, hidden: !query });
  document.body.classList.toggle("searching", query !== "");
  fitTables();
}

function startContents() {
  const contents = document.getElementById("contents");
  for (const [number, part] of parts.filter(titleOf).entries()) {
    part.id = `part-${number + 1}`;
    const link = Object.assign(document.createElement("a"), { href: `#${part.id}`, textContent: titleOf(part).textContent });
    link.addEventListener("click", () => {
      searchBox.value = "";
      showMatches();
    });
    contents.querySelector("nav").append(link);
  }
  addEventListener("click", (event) => event.target.closest("#contents summary") || (contents.open = false));
}

function startSearch() {
  startContents();
  searchBox.addEventListener("input", () => {
    showMatches();
    if (searchBox.value.trim()) (parts.find((part) => !part.hidden) ?? document.getElementById("results")).scrollIntoView();
  });
  showMatches();
}
