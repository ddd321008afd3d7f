const form = document.querySelector("form"), body = document.querySelector("tbody");
const headings = [...document.querySelectorAll("th button")], rows = [...body.rows];
const fields = [...form.elements].filter(field => field.name);
const words = rows.map(row => row.dataset.words.toLowerCase());
const collator = new Intl.Collator(undefined, { numeric: true });
let sortedBy = "";

function filter() {
  // A space group is found however it is spaced.
  const text = form.text.value.trim().toLowerCase();
  const isGroup = words => /^[pabcifrh] +-?\d[-\d\s/:a-z]*$/.test(words);
  const wanted = (isGroup(text) ? [text] : text.match(/"[^"]*"?|\S+/g) ?? [])
    .map(word => word.replaceAll('"', ""))
    .map(word => isGroup(word) ? [word, word.replace(/\s/g, "")] : [word]);
  const chosen = fields.filter(field => field !== form.text && field.value);
  let shown = 0;
  rows.forEach((row, n) => {
    const passes = chosen.every(field => row.dataset[field.name] === field.value)
      && wanted.every(forms => forms.some(word => words[n].includes(word)));
    if (row.hidden === passes) row.hidden = !passes;
    shown += passes;
  });
  // This line is printed, and the fields are not.
  const terms = fields.filter(field => field.value).map(field => `${field.name} “${field.value}”`);
  document.getElementById("filtered").textContent =
    terms.length ? `${shown} of ${rows.length} with ${terms.join(", ")}` : "";
}

function sort(by) {
  if (by === sortedBy) return;
  const [key, order] = by.split(","), heading = headings.find(each => each.dataset.key === key);
  const sign = order === "descending" ? -1 : 1;
  let sorted = rows;
  if (heading) {
    const isNumber = key in ranks || "number" in heading.dataset;
    const valueOf = row => {
      if (key in ranks) return key in row.dataset ? ranks[key].indexOf(row.dataset[key]) : null;
      const cell = row.querySelector(`.${key}`);
      return cell && (cell.dataset.value ?? cell.textContent);
    };
    // Empty cells come last in either order.
    sorted = rows.map(row => [valueOf(row), row]).sort(([a], [b]) =>
      a === null || b === null ? (a === null) - (b === null)
        : sign * (isNumber ? a - b : collator.compare(a, b))).map(([, row]) => row);
  }
  // Emptying it first is far quicker than moving each row.
  body.replaceChildren();
  for (const row of sorted) body.append(row);
  for (const each of headings) {
    delete each.dataset.order;
    each.closest("th").ariaSort = null;
  }
  if (heading) {
    heading.closest("th").ariaSort = heading.dataset.order = sign < 0 ? "descending" : "ascending";
  }
  sortedBy = heading ? by : "";
}

// The order and the filters are kept in the address, as in #d_min,ascending&verdict=good, so that
// they outlast a reload and can be sent to a colleague.
function remember() {
  const filters = new URLSearchParams(fields.filter(x => x.value).map(x => [x.name, x.value]));
  history.replaceState(null, "", `#${sortedBy}${`${filters}` && "&"}${filters}`);
}

function recall() {
  const filters = new URLSearchParams(location.hash.slice(1));
  for (const field of fields) {
    const value = filters.get(field.name) ?? "";
    // No data set may be in that state any longer.
    if (field.options && ![...field.options].some(each => each.value === value)) {
      field.add(new Option(`${value} (0)`, value));
    }
    field.value = value;
  }
  sort(location.hash.slice(1).split("&")[0]);
  filter();
}

for (const heading of headings) {
  heading.addEventListener("click", () => {
    const { key, order } = heading.dataset;
    sort(`${key},${order === "ascending" ? "descending" : "ascending"}`);
    remember();
  });
}
for (const kind of ["input", "change"]) form.addEventListener(kind, () => { filter(); remember(); });
form.addEventListener("submit", event => event.preventDefault());
form.addEventListener("reset", event => {
  event.preventDefault();
  for (const field of fields) field.value = "";
  filter();
  remember();
});
body.addEventListener("click", ({ target }) => {
  if (!target.matches("button")) return;
  const more = target.closest("tr").querySelector(".more");
  more.hidden = !more.hidden;
  target.ariaExpanded = !more.hidden;
});
addEventListener("hashchange", recall);
recall();
