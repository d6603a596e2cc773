const PAGE_SIZE = 15;
const getElement = (id) => document.getElementById(id);
const data = JSON.parse(getElement("index").textContent);
const body = document.querySelector("#browser tbody");
const searchTexts = [];
let matches = [];
let start = 0;

function readTrial(row) {
  const [variant, caseIndex, repeat, outcome, tokens, cost, latency] = data.rows[row];
  const [id, ...tags] = data.cases[caseIndex];
  const [input = "", result = "", reason = ""] = (data.excerpts[row] ?? []).map((n) => data.texts[n]);
  return { variant, id, tags, repeat, outcome, tokens, cost, latency, input, result, reason };
}

function getSearchText(row) {
  if (searchTexts[row] === undefined) {
    const trial = readTrial(row);
    const trace = getElement(`trace-${row}`);
    const contents = [...(trace?.querySelectorAll("pre, .message, .head b") ?? [])];
    searchTexts[row] = [
      trial.id, data.variants[trial.variant], data.outcomes[trial.outcome][0],
      ...trial.tags.map((tag) => data.tags[tag]), trial.input, trial.result, trial.reason,
      ...contents.map((element) => element.textContent),
    ].join("\n").toLowerCase();
  }
  return searchTexts[row];
}

function applyFilters() {
  const [variant, outcome, tag] = ["variant", "outcome", "tag"].map((id) => getElement(id).value);
  const words = getElement("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  matches = [];
  data.rows.forEach(([variantIndex, caseIndex, , outcomeIndex], row) => {
    if (variant && variantIndex !== Number(variant)) return;
    if (outcome && outcome !== String(outcomeIndex) && outcome !== data.outcomes[outcomeIndex][1]) return;
    if (tag && !data.cases[caseIndex].includes(Number(tag), 1)) return;
    if (words.every((word) => getSearchText(row).includes(word))) matches.push(row);
  });
  showPage(0);
}

function appendElement(parent, name, properties) {
  return parent.appendChild(Object.assign(document.createElement(name), properties));
}

function showPage(index) {
  start = index;
  const rows = matches.slice(start, start + PAGE_SIZE);
  body.replaceChildren();
  rows.forEach(appendRow);
  const [first, last, total] = [start + 1, start + rows.length, matches.length].map((n) => n.toLocaleString("en"));
  const noun = matches.length === 1 ? "trial" : "trials";
  getElement("count").textContent = rows.length ? `${first} to ${last} of ${total} ${noun}` : "No trial matches.";
  getElement("previous").disabled = start === 0;
  getElement("next").disabled = start + PAGE_SIZE >= matches.length;
}

function appendRow(row) {
  const trial = readTrial(row);
  const [outcome, outcomeClass] = data.outcomes[trial.outcome];
  const line = appendElement(body, "tr", { className: "trial" });
  const name = trial.repeat ? `${trial.id} #${trial.repeat}` : trial.id;
  const button = appendElement(line.insertCell(), "button", { textContent: name, ariaExpanded: "false" });
  appendElement(line.insertCell(), "div", { textContent: data.variants[trial.variant] });
  appendElement(line.insertCell(), "span", { className: `tag ${outcomeClass}`, textContent: outcome });
  const isReasonUseful = outcomeClass === "bad" && trial.reason && trial.reason !== outcome;
  for (const text of [trial.input, isReasonUseful ? trial.reason.replace(`${outcome}: `, "") : trial.result])
    appendElement(line, "td", { className: "excerpt", textContent: text, title: text });
  const tokens = trial.tokens < 0 ? "unknown" : trial.tokens.toLocaleString("en");
  for (const text of [tokens, data.costs[trial.cost], data.latencies[trial.latency]])
    line.insertCell().textContent = text;
  line.addEventListener("click", () => {
    const isOpen = button.ariaExpanded === "true";
    button.ariaExpanded = String(!isOpen);
    if (isOpen) line.nextElementSibling.remove();
    else showTrace(row, Object.assign(body.insertRow(line.sectionRowIndex + 1).insertCell(), { colSpan: 8 }));
  });
}

function showTrace(row, cell) {
  const trace = document.querySelector(`#trace-${row} > .timeline`);
  if (!trace) {
    const { input, result, reason } = readTrial(row);
    for (const textContent of [input, result, reason, "This trial's trace is not in the report."])
      appendElement(cell, "p", { className: "note", textContent });
    return;
  }
  cell.append(trace.cloneNode(true));
  for (const link of cell.querySelectorAll("a[href^='#opening-']"))
    link.replaceWith(...getElement(link.hash.slice(1)).cloneNode(true).childNodes);
}

function addOptions(id, labels) {
  labels.forEach((label, index) => getElement(id).add(new Option(label, index)));
  getElement(id).hidden = !labels.length;
}

if (data.outcomes.some(([, outcomeClass]) => outcomeClass === "bad"))
  getElement("outcome").add(new Option("all failures", "bad"));
addOptions("variant", data.variants);
addOptions("outcome", data.outcomes.map(([label]) => label));
addOptions("tag", data.tags);
document.querySelector(".filters").addEventListener("input", applyFilters);
getElement("previous").addEventListener("click", () => showPage(start - PAGE_SIZE));
getElement("next").addEventListener("click", () => showPage(start + PAGE_SIZE));
getElement("traces").hidden = true;
getElement("browser").hidden = false;
applyFilters();
