// Hovering over the map and searching it. Ids and names are only ever set as text.
const dots = [...document.querySelectorAll("#map circle")];
const caption = document.getElementById("caption");
const search = document.getElementById("search");

for (const dot of dots) {
  dot.addEventListener("pointerenter", () => (caption.textContent = dot.textContent));
}
search.addEventListener("input", () => {
  const wanted = search.value.trim().toLowerCase();
  const found = new Set(dots.filter((dot) => wanted && dot.textContent.toLowerCase().includes(wanted)));
  for (const dot of dots) {
    dot.classList.toggle("found", found.has(dot));
    dot.classList.toggle("faded", wanted !== "" && !found.has(dot));
  }
  const titles = [...found].slice(0, 5).map((dot) => dot.textContent);
  caption.textContent = wanted && `${found.size} of the ${dots.length} nodes on the map match. ${titles.join(" · ")}`;
});
