// Renders a rulebook step: the source text with each extracted quote highlighted, and the decision with its reasons.

import { formatInlineJson, h, truncate } from "./dom.js";
import { renderCollapsible, renderFieldList, renderPreformatted } from "./values.js";

const SOURCE_LABELS = { given: "given", copied: "copied from the text", judged: "judged by a model" };

/**
 * Return the UTF-16 range of `quote` in `text`, or null. `span` counts code points. Redaction of a secret shifts the
 * offsets, so the fallback is a search for the quote.
 */
function locateQuote(text, { quote, span }) {
  if (!quote) return null;
  const expectedStart = [...text].slice(0, span?.[0] ?? 0).join("").length;
  const start = text.startsWith(quote, expectedStart) ? expectedStart : text.indexOf(quote);
  return start < 0 ? null : { start, end: start + quote.length };
}

/** Split `text` at every quote boundary, because quotes can overlap. Each quote is followed by its fact's label. */
function highlightQuotes(text, facts) {
  const quotes = facts.flatMap(([name, fact]) => {
    const range = locateQuote(text, fact);
    return range ? { name, ...fact, ...range } : [];
  });
  const boundaries = [...new Set([0, text.length, ...quotes.flatMap(({ start, end }) => [start, end])])].sort(
    (a, b) => a - b,
  );
  return boundaries.slice(1).map((end, index) => {
    const segment = text.slice(boundaries[index], end);
    const coveringQuotes = quotes.filter((quote) => quote.start < end && end <= quote.end);
    if (!coveringQuotes.length) return segment;
    const renderLabel = ({ name, value, source }) =>
      h(`span.badge.${source}`, `${name} = ${truncate(formatInlineJson(value), 24)}`);
    const source = coveringQuotes.some((quote) => quote.source === "judged") ? "judged" : "copied";
    return [h(`mark.${source}`, segment), coveringQuotes.filter((quote) => quote.end === end).map(renderLabel)];
  });
}

/**
 * Render the text and the decision of a rulebook step.
 * @param {string} key Identifies the step in the stored view state.
 * @param {string | undefined} text The text that facts were extracted from.
 * @param {object | null} decision The step's output, or null while it is running.
 * @returns {HTMLElement}
 */
export function renderRulebookStep(key, text, decision) {
  const { values = {}, facts = {}, questions = [], because = [], status, proof } = decision ?? {};
  const factEntries = Object.entries(facts);
  const renderSection = (title, items, render) => items.length > 0 && [h("h4", title), render(items)];
  const renderList = (texts) =>
    h(
      "ul",
      texts.map((line) => h("li", line)),
    );
  const renderFact = ([name, { value, source }]) => [
    h("code", `${name} = ${formatInlineJson(value)}`),
    " ",
    h(`span.badge.${source}`, SOURCE_LABELS[source]),
  ];
  return h(
    "section.reading.halves",
    { "aria-label": "Rulebook" },
    h(
      "div",
      text && [h("h4", "Text"), h("blockquote.prose", highlightQuotes(text, factEntries))],
      renderSection("Facts", factEntries.map(renderFact), renderList),
    ),
    h(
      "div",
      renderSection("Decided", Object.entries(values), (entries) => renderFieldList(`${key} values`, entries)),
      renderSection("Still to ask", questions, renderList),
      renderSection(
        status === "conflict" ? "These cannot all be true" : "Because",
        because.map(({ says }) => says),
        renderList,
      ),
      proof &&
        h(
          "div.payload",
          renderCollapsible(`${key} proof`, "The solver's proof", () =>
            renderPreformatted(`${key} proof`, JSON.stringify(proof, null, 2)),
          ),
        ),
    ),
  );
}
