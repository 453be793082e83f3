"use strict";
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const ROWS = 100;
const PAUSE = 150; // milliseconds; a browser stops following an address that changes too often
const STEPS = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };

// The address holds all that is shown, so Back, a reload and a link all give the same view.
let view, drawn, pending;

// Only textContent is ever set, so a response cannot become markup.
function add(parent, tag, text = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text, className }));
}

const isCut = (letter) => letter < "a";
const look = (letter) => `cell ${letter.toLowerCase()}${isCut(letter) ? " cut" : ""}`;
const outcome = (letter) =>
  view.setting.outcomes[letter.toLowerCase().charCodeAt(0) - 97] + (isCut(letter) ? ", cut off" : "");
const brief = (text) => (text.length > 80 ? `${text.slice(0, 80)}...` : text); // a candidate can fill pages
const within = (value, count) => Math.max(Math.min(parseInt(value) || 0, count - 1), 0);

// For each ordering, the number of its answer among the problem's. 0 is no answer.
function numbers(result, problem) {
  const count = data.settings[result.setting].orderings;
  return [...result.answers.slice(problem * count, (problem + 1) * count)].map((c) => c.charCodeAt(0) - 48);
}

function viewAt(address) {
  const result = data.results.find((r) => r.name === address.get("result")) ?? data.results[0];
  const setting = data.settings[result.setting], changing = address.get("changing") === "1";
  const problem = within(address.get("problem"), setting.ids.length);
  const listed = [...setting.ids.keys()].filter((p) => !changing || numbers(result, p).some((n) => n > 1));
  const ordering = within(address.get("ordering"), setting.orderings), row = listed.indexOf(problem);
  return { result, setting, changing, problem, ordering, listed, row, first: Math.max(row - (row % ROWS), 0) };
}

// A move by key is no step for Back, and reaches the address once the key has come to rest.
function go(changes, isStep = true) {
  const { result, problem, ordering, changing } = view;
  const address = new URLSearchParams({ result: result.name, problem, ordering, changing: +changing, ...changes });
  if (isStep) {
    pending?.write();
    history.pushState(null, "", `#${address}`);
  } else {
    clearTimeout(pending?.timer);
    const write = () => { dropPending(); history.replaceState(null, "", `#${address}`); };
    pending = { write, timer: setTimeout(write, PAUSE) };
  }
  show(address);
}

function dropPending() {
  clearTimeout(pending?.timer);
  pending = null;
}

// After Back, a reload or a link. A link to a section leaves the grid as it is.
function follow() {
  dropPending();
  const address = new URLSearchParams(location.hash.slice(1)), isCell = address.has("result");
  if (isCell || !location.hash || !view) show(address);
  if (!isCell) return;
  document.querySelector(".browse").scrollIntoView({ block: "nearest" });
  document.querySelector(".chosen")?.focus();
}

function distinctAnswers(problem) {
  const { result, setting } = view, found = numbers(result, problem), names = [];
  for (let number = 1; found.includes(number); number++) {
    const name = result.texts[problem * setting.orderings + found.indexOf(number)]?.[1] ?? "?";
    names.push(`${number}: ${brief(result.lettered ? name.replace(/^[A-Z]\) /, "") : name)}`);
  }
  return names.join("; ");
}

function drawGrid() {
  const { result, setting, listed, first } = view, grid = byId("grid");
  const end = Math.min(first + ROWS, listed.length);
  byId("previous").disabled = first === 0;
  byId("next").disabled = end === listed.length;
  byId("previous").hidden = byId("next").hidden = listed.length <= ROWS;
  byId("count").textContent = listed.length ? `Problems ${first + 1} to ${end} of ${listed.length}` : "No problem";
  byId("key").replaceChildren();
  for (const letter of [...new Set(result.outcomes)].sort((a, b) => a.localeCompare(b))) {
    const entry = add(byId("key"), "span");
    add(entry, "span", "", look(letter));
    entry.append(outcome(letter));
    byId("key").append(" ");
  }
  grid.replaceChildren();
  const heading = add(add(grid, "thead"), "tr"), body = add(grid, "tbody");
  add(heading, "th");
  for (let ordering = 0; ordering < setting.orderings; ordering++) add(heading, "th", ordering % 5 && setting.orderings > 5 ? "" : ordering);
  for (const problem of listed.slice(first, end)) {
    const row = add(body, "tr");
    add(row, "th", setting.ids[problem]);
    numbers(result, problem).forEach((number, ordering) => {
      const letter = result.outcomes[problem * setting.orderings + ordering];
      const cell = add(add(row, "td"), "button", number || "", look(letter));
      cell.id = `cell-${problem}-${ordering}`;
      cell.tabIndex = -1;
      cell.title = `${setting.ids[problem]}, ordering ${ordering}: ${outcome(letter)}`;
      cell.onclick = () => go({ problem, ordering });
    });
    add(row, "td", distinctAnswers(problem), "answers");
  }
}

function drawSide(panel, ordering) {
  const { result, setting, problem } = view, index = problem * setting.orderings + ordering;
  const asked = setting.problems[problem], given = result.texts[index];
  add(panel, "b", `Problem ${setting.ids[problem]}, ordering ${ordering}: ${outcome(result.outcomes[index])}`);
  if (!asked || !given) {
    add(panel, "p", "The page has no room for its text, which is in the workdir.", "note");
    return;
  }
  const [head, separator, tail] = asked.around, [text, answer] = given, isText = typeof text === "string";
  add(panel, "div", isText ? "The response" : "The log-likelihood of each choice", "note");
  add(panel, "pre", isText ? text : text.map((score, i) => `${asked.choices[i]}: ${score}`).join("\n"), "response");
  for (const line of [
    asked.keys[ordering] && `The right answer: ${brief(asked.keys[ordering])}`,
    `The model's answer: ${brief(answer ?? "none was found")}`,
    `Its answers to this problem: ${distinctAnswers(problem) || "none"}`,
    asked.place && `From ${asked.place}`,
  ]) if (line) add(panel, "div", line, "note");
  const message = head + asked.orders[ordering].map((item) => asked.items[item]).join(separator) + tail;
  add(panel, "pre", [asked.system, message].filter(Boolean).join("\n\n"), "prompt");
}

function drawDetail() {
  byId("opened").replaceChildren();
  const sides = add(byId("opened"), "div", "", "sides");
  for (const ordering of view.setting.isPair ? [0, 1] : [view.ordering]) drawSide(add(sides, "div"), ordering);
}

function show(address) {
  const hadFocus = byId("grid").contains(document.activeElement);
  view = viewAt(address);
  byId("result").selectedIndex = data.results.indexOf(view.result);
  byId("changing").checked = view.changing;
  const rows = JSON.stringify([view.result.name, view.changing, view.first]);
  if (rows !== drawn) drawGrid();
  drawn = rows;
  // The grid is one stop for Tab.
  for (const cell of byId("grid").querySelectorAll("[tabindex='0']")) {
    cell.tabIndex = -1;
    cell.classList.remove("chosen");
  }
  const chosen = byId(`cell-${view.problem}-${view.ordering}`), stop = chosen ?? byId("grid").querySelector("button");
  chosen?.classList.add("chosen");
  if (stop) stop.tabIndex = 0;
  if (hadFocus) stop?.focus();
  drawDetail();
}

for (const result of data.results) add(byId("result"), "option", result.name);
byId("result").onchange = () => go({ result: data.results[byId("result").selectedIndex].name });
byId("changing").onchange = () => {
  go({ changing: +byId("changing").checked });
  if (view.row < 0 && view.listed.length) go({ problem: view.listed[0] }, false);
};
byId("previous").onclick = () => go({ problem: view.listed[view.first - ROWS] });
byId("next").onclick = () => go({ problem: view.listed[view.first + ROWS] });
byId("grid").onkeydown = (event) => {
  if (!STEPS[event.key] || event.altKey || event.metaKey) return;
  event.preventDefault();
  const [down, right] = STEPS[event.key], { listed, row, ordering, setting } = view;
  go({ problem: listed[within(row + down, listed.length)], ordering: within(ordering + right, setting.orderings) }, false);
};
addEventListener("hashchange", follow);
addEventListener("pageshow", follow); // a browser puts back the menu's last choice after the script has run
follow();
