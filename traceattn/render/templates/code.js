// A copy button on every block of code.

const COPIED_MS = 1500;

async function copy(code, button) {
  try {
    // Without the last line's end, a pasted command waits to be read before it runs. A patch needs that end.
    await navigator.clipboard.writeText(code.children.length > 1 ? code.textContent : code.textContent.trimEnd());
    button.textContent = "Copied";
  } catch {
    // A page that is served over plain HTTP gets no clipboard.
    getSelection().selectAllChildren(code);
    button.textContent = document.execCommand("copy") ? "Copied" : "Selected";
  }
  setTimeout(() => (button.textContent = "Copy"), COPIED_MS);
}

function startCopyButtons() {
  for (const block of document.querySelectorAll(".code")) {
    const button = Object.assign(document.createElement("button"), { type: "button", className: "copy", textContent: "Copy" });
    button.addEventListener("click", () => copy(block.querySelector("pre"), button));
    block.prepend(button);
  }
}
