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

const MOST_ROWS = 50;

function sizeText(count) {
  const power = Math.min(Math.floor(Math.log2(count || 1) / 10), 6);
  return power ? `${(count / 1024 ** power).toFixed(2)} ${" KMGTPE"[power]}iB` : `${count} B`;
}

function element(tag, text = "", className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

// List the kinds of buffer that are live at one bar, largest first.
function liveTable(data, bar) {
  const counts = new Map();
  for (const [kind, start, end, count] of data.stays) {
    if (start <= bar && bar < end) counts.set(kind, (counts.get(kind) ?? 0) + count);
  }
  if (!counts.size) return element("p", "Only the arguments are live.");
  const rows = [...counts]
    .map(([kind, count]) => [count * data.kinds[kind][0], count, ...data.kinds[kind].slice(1)])
    .sort((one, other) => other[0] - one[0]);
  const shown = rows.slice(0, MOST_ROWS).map(([bytes, ...rest]) => [sizeText(bytes), ...rest]);
  const columns = ["bytes", "alike", ...data.columns]
    .map((name, at) => ({ name, at, kind: at < 2 ? "figure" : name }))
    .filter(({ at }) => shown.some((row) => row[at]));

  const table = element("table");
  const heads = columns.map(({ name, kind }) => element("th", name, kind));
  table.createTHead().insertRow().append(...heads);
  const body = table.createTBody();
  for (const row of shown) {
    const line = body.insertRow();
    for (const { name, at, kind } of columns) {
      line.appendChild(element("td", row[at], kind)).dataset.label = name;
    }
  }
  const box = element("div", "", "scroll");
  box.tabIndex = 0;
  box.append(table);
  if (rows.length > shown.length) box.append(element("p", `and ${rows.length - shown.length} more`));
  return box;
}

for (const chart of document.querySelectorAll(".chart")) {
  const data = JSON.parse(chart.dataset.chart);
  const slider = chart.querySelector("[type=range]");
  const show = () => {
    const bar = slider.valueAsNumber;
    for (const line of chart.querySelectorAll("line")) {
      for (const end of ["x1", "x2"]) line.setAttribute(end, bar + 0.5);
    }
    chart.querySelector(".step").replaceChildren(element("h3", data.titles[bar]), liveTable(data, bar));
  };
  const colour = () => {
    const chosen = chart.querySelector(":checked").value;
    for (const way of chart.querySelectorAll(".way")) way.hidden = way.dataset.way !== chosen;
  };
  for (const svg of chart.querySelectorAll("svg")) {
    svg.addEventListener("click", (event) => {
      const box = svg.getBoundingClientRect();
      slider.value = Math.floor(((event.clientX - box.left) / box.width) * data.titles.length);
      show();
    });
  }
  slider.addEventListener("input", show);
  chart.querySelector(".ways").addEventListener("change", colour);
  show();
  colour();
}
