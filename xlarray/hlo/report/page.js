// A click on a column's head sorts by it: figures largest first, and text from A. Another reverses.
const texts = new Intl.Collator(undefined, { numeric: true });

for (const head of document.querySelectorAll("th")) {
  head.addEventListener("click", () => {
    const isFigure = head.classList.contains("figure");
    const descends = head.ariaSort ? head.ariaSort === "ascending" : isFigure;
    for (const other of head.parentElement.children) other.ariaSort = null;
    head.ariaSort = descends ? "descending" : "ascending";

    const compare = (one, other) => {
      const [a, b] = [one, other].map((row) => row.cells[head.cellIndex]);
      if (isFigure) return (a.dataset.value ?? 0) - (b.dataset.value ?? 0);
      return texts.compare(a.textContent, b.textContent);
    };
    const body = head.closest("table").tBodies[0];
    body.append(...[...body.rows].sort((a, b) => (descends ? compare(b, a) : compare(a, b))));
  });
}
