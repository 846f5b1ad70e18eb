"use strict";
const PAGE = 30;
const byId = (id) => document.getElementById(id);
const { cards, pictures, total } = JSON.parse(byId("data").textContent);
let matches = [];

// Strings are appended as text nodes, so nothing from a puzzle or a model is ever read as markup.
function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.filter(Boolean));
  return element;
}

function drawOption(card, text, index) {
  const share = card.shares[index];
  const marks = [index === card.choice && "chosen", index === card.answer && "right answer"].filter(Boolean);
  return make(
    "div",
    { className: index === card.answer ? "option key" : "option" },
    share !== undefined && make("meter", { value: share }),
    share !== undefined && make("small", {}, `${Math.round(100 * share)}%`),
    `${"ABCDEFGHI"[index]}. ${text}${marks.length ? `  ← ${marks.join(", ")}` : ""}`,
  );
}

function drawCard(card) {
  const picture = pictures[card.picture];
  const verdict = card.right ? "right" : card.choice === null && !card.generated ? "unanswered" : "wrong";
  const facts = [card.skill, verdict, card.route && `answered by ${card.route}`].filter(Boolean);
  const notes = card.notes.map(([title, text]) =>
    make("details", { open: true }, make("summary", {}, title), make("p", { className: "note" }, text)),
  );
  return make(
    "article",
    { className: card.right ? "right" : "" },
    picture && make("img", { src: `data:image/webp;base64,${picture}`, alt: "The puzzle's picture" }),
    make(
      "div",
      {},
      make("p", {}, make("b", {}, card.id), ` · ${facts.join(" · ")}`),
      make("p", {}, card.question),
      ...card.options.map((text, index) => drawOption(card, text, index)),
      card.generated && make("p", {}, `Generated: ${card.generated}`),
      card.answerText && make("p", { className: "option key" }, `Right answer: ${card.answerText}`),
    ),
    notes.length > 0 && make("div", {}, ...notes),
  );
}

function words(card) {
  card.words ??= [card.id, card.question, card.generated, ...card.options, ...card.notes.map((note) => note[1])]
    .join("\n")
    .toLowerCase();
  return card.words;
}

function showMore() {
  const shown = byId("cards").childElementCount;
  byId("cards").append(...matches.slice(shown, shown + PAGE).map(drawCard));
  byId("more").hidden = shown + PAGE >= matches.length;
}

function filter() {
  const wrongOnly = byId("wrong").checked;
  const [skill, root, search] = ["skill", "root", "search"].map((id) => byId(id).value.trim().toLowerCase());
  matches = cards.filter(
    (card) =>
      !(wrongOnly && card.right) &&
      (!skill || card.skill === skill) &&
      (!root || card.root === root) &&
      (!search || words(card).includes(search)),
  );
  const sample = cards.length < total ? `, an even sample of all ${total}` : "";
  byId("count").value = `${matches.length} of ${cards.length}${sample}`;
  byId("cards").replaceChildren();
  showMore();
}

for (const name of ["skill", "root"]) {
  const values = [...new Set(cards.map((card) => card[name]).filter(Boolean))];
  byId(name).append(...values.map((value) => make("option", {}, value)));
  byId(name).parentElement.hidden = !values.length;
}
byId("filters").addEventListener("input", filter);
byId("filters").addEventListener("submit", (event) => event.preventDefault());
byId("more").addEventListener("click", showMore);
filter();
