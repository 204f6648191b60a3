"use strict";
const PRINT_DPI = 600;

// Native fragment navigation fails inside MLflow's viewer, and does not open a collapsed section.
function revealSection(id) {
  const target = document.getElementById(id);
  for (let element = target; element; element = element.parentElement) {
    if (element.tagName === "DETAILS") element.open = true;
  }
  target?.scrollIntoView();
}

function savePng(link, image) {
  const canvas = document.createElement("canvas");
  canvas.width = Math.round(link.dataset.inches * PRINT_DPI);
  canvas.height = Math.round((canvas.width * image.naturalHeight) / image.naturalWidth);
  canvas.getContext("2d").drawImage(image, 0, 0, canvas.width, canvas.height);
  canvas.toBlob((blob) => {
    const href = URL.createObjectURL(blob);
    Object.assign(document.createElement("a"), { href, download: link.download }).click();
  });
}

document.addEventListener("click", (event) => {
  const link = event.target.closest("a");
  const figure = event.target.closest("figure.picture");
  const menu = document.querySelector("nav details");
  if (menu && (link || !menu.contains(event.target))) menu.open = false;
  if (link?.getAttribute("href").startsWith("#")) {
    event.preventDefault();
    revealSection(link.getAttribute("href").slice(1));
    if (window.top === window) history.pushState(null, "", link.getAttribute("href"));
  } else if (link?.dataset.inches) {
    event.preventDefault();
    savePng(link, figure.querySelector("img"));
  } else if (figure && event.target.matches("img, button")) {
    figure.querySelector("button").ariaPressed = figure.classList.toggle("large");
  }
});

// Download the embedded SVG, since the page may have been copied without figures/.
for (const figure of document.querySelectorAll("figure.picture")) {
  figure.querySelector("a.svg").href = figure.querySelector("img").src;
}
for (const name of ["load", "hashchange"]) {
  window.addEventListener(name, () => revealSection(location.hash.slice(1)));
}
