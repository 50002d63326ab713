// Each text comes coloured by its overall attention. This adds the hops, when they are asked for.
const shades = ["", ...document.body.dataset.shades];
const hops = Number(document.body.dataset.hops);
const menu = document.querySelector("select");

// Deflated bytes [1 + r, n]: the overall weights, with the peak at 255, then each hop's shades.
async function unpack(passage) {
  const bytes = Uint8Array.from(atob(passage.dataset.table), (c) => c.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Uint8Array(await new Response(stream).arrayBuffer());
}

// Hop 0 is the overall view.
async function paint(passage, hop, target = passage) {
  const words = target.querySelectorAll("u");
  if (!words.length) return;
  const table = await (passage.table ??= unpack(passage));
  words.forEach((word, i) => {
    word.overall ??= word.className;
    word.className = hop ? shades[table[hop * words.length + i]] : word.overall;
    word.title = `${((100 * passage.dataset.peak * table[i]) / 255).toFixed(1)}%`;
  });
}

// Only texts in sight follow the menu, so that a long page answers as fast as a short one.
const inSight = new Set();
const observer = new IntersectionObserver(
  (changes) => {
    for (const { target, isIntersecting } of changes) {
      isIntersecting ? inSight.add(target) : inSight.delete(target);
      if (isIntersecting) follow(target);
    }
  },
  { rootMargin: "100%" },
);
const passagesOf = (article) => article.querySelectorAll("[data-table]");
const follow = (article) => passagesOf(article).forEach((p) => paint(p, menu.selectedIndex));
const articles = document.querySelectorAll("article");
articles.forEach((article) => observer.observe(article));
menu.onchange = () => inSight.forEach(follow);

// "Each hop" repeats a text once for every hop.
function unfold({ target: details }) {
  if (details.querySelector("ol")) return;
  const list = details.appendChild(document.createElement("ol"));
  for (let hop = 1; hop <= hops; hop++) {
    const item = list.appendChild(document.createElement("li"));
    for (const passage of passagesOf(details.closest("article"))) {
      const copy = item.appendChild(passage.cloneNode(true));
      delete copy.dataset.table;
      paint(passage, hop, copy);
    }
  }
}
document.addEventListener("toggle", unfold, true);
document.body.className = "live";
