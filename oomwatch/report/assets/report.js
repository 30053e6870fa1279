// Copy buttons. The clipboard's own interface is missing on plain HTTP, where a selection is copied instead.
for (const button of document.querySelectorAll("[data-copy]")) {
  button.hidden = false;
  button.addEventListener("click", async () => {
    const code = button.parentNode.querySelector("code");
    let copied = true;
    try {
      await navigator.clipboard.writeText(code.textContent);
    } catch {
      getSelection().selectAllChildren(code);
      copied = document.execCommand("copy");
    }
    button.textContent = copied ? "Copied" : "Selected";
    setTimeout(() => (button.textContent = "Copy"), 2000);
  });
}

// The daemon serves the same file that is saved, and only there do these links lead anywhere.
if (location.protocol.startsWith("http") && /\/api\/v1\/incidents\/[^/]+\/report$/.test(location.pathname)) {
  for (const link of document.querySelectorAll("[data-href]")) link.href = link.dataset.href;
  document.querySelector(".served").hidden = false;
}

// Paper has nothing to click on.
addEventListener("beforeprint", () => document.querySelectorAll("details").forEach((details) => (details.open = true)));
