"use strict";
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const ROWS = 100;
let first = 0;

// Only textContent is ever set, so a response cannot become markup.
function add(parent, tag, text = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text, className }));
}

const chosen = () => data.results[byId("result").selectedIndex];
const isCut = (letter) => letter < "a";
const look = (letter) => `cell ${letter.toLowerCase()}${isCut(letter) ? " cut" : ""}`;
const outcome = (setting, letter) =>
  setting.outcomes[letter.toLowerCase().charCodeAt(0) - 97] + (isCut(letter) ? ", cut off" : "");

function open(cell, problem, ordering) {
  const result = chosen(), setting = data.settings[result.setting], panel = byId("opened");
  const index = problem * setting.orderings + ordering;
  const asked = setting.problems[problem], given = result.texts[index];
  document.querySelector(".chosen")?.classList.remove("chosen");
  cell.classList.add("chosen");
  panel.replaceChildren();
  add(panel, "b", `Problem ${setting.ids[problem]}, ordering ${ordering}: ${outcome(setting, result.outcomes[index])}`);
  if (!asked || !given) {
    add(panel, "p", "The page has no room for its text, which is in the workdir.", "note");
    return;
  }
  const [head, separator, tail] = asked.around, [text, answer] = given;
  add(panel, "p", `The right answer is ${asked.keys[ordering]}. The model's was ${answer ?? "not found"}.`, "note");
  const message = head + asked.orders[ordering].map((item) => asked.items[item]).join(separator) + tail;
  add(panel, "pre", [asked.system, message].filter(Boolean).join("\n\n"), "prompt");
  const isText = typeof text === "string";
  add(panel, "span", isText ? "The response" : "The log-likelihood of each choice", "note");
  add(panel, "pre", isText ? text : text.map((score, i) => `${asked.choices[i]}: ${score}`).join("\n"), "response");
}

function show(start) {
  const result = chosen(), setting = data.settings[result.setting], grid = byId("grid");
  const problems = setting.ids.length, end = Math.min(start + ROWS, problems);
  first = start;
  byId("previous").disabled = start === 0;
  byId("next").disabled = end === problems;
  byId("previous").hidden = byId("next").hidden = problems <= ROWS;
  byId("count").textContent = problems > ROWS ? `Problems ${start + 1} to ${end} of ${problems}` : "";
  byId("key").replaceChildren();
  for (const letter of [...new Set(result.outcomes)].sort((a, b) => a.localeCompare(b))) {
    const entry = add(byId("key"), "span");
    add(entry, "span", "", look(letter));
    entry.append(outcome(setting, letter));
    byId("key").append(" ");
  }
  grid.replaceChildren();
  const heading = add(add(grid, "thead"), "tr"), body = add(grid, "tbody");
  add(heading, "th");
  for (let ordering = 0; ordering < setting.orderings; ordering++) add(heading, "th", ordering % 5 ? "" : ordering);
  for (let problem = start; problem < end; problem++) {
    const row = add(body, "tr");
    add(row, "th", setting.ids[problem]);
    for (let ordering = 0; ordering < setting.orderings; ordering++) {
      const letter = result.outcomes[problem * setting.orderings + ordering];
      const cell = add(add(row, "td"), "button", "", look(letter));
      cell.title = `${setting.ids[problem]}, ordering ${ordering}: ${outcome(setting, letter)}`;
      cell.onclick = () => open(cell, problem, ordering);
    }
  }
  body.querySelector("button").click();
}

for (const result of data.results) add(byId("result"), "option", result.name);
byId("result").addEventListener("input", () => show(0));
byId("previous").addEventListener("click", () => show(first - ROWS));
byId("next").addEventListener("click", () => show(first + ROWS));
show(0);
