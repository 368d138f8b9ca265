// Renders a solver's proof: its constraints, values and verification checks.

import { formatDuration, formatInlineJson, h, renderBadge } from "./dom.js";
import { renderPreformatted } from "./values.js";

const VERDICT_LABELS = {
  one_of_several: "one of several solutions:",
  all_solutions: "all the solutions:",
  no_solution: "confirmed by a second search:",
};

/** Return whether `value` has the shape of a proof. A tool can put any value under `proof` in its metadata. */
export const isProof = (value) => typeof value?.status === "string" && value.checks?.constructor === Object;

/**
 * Render a solver result, which has a `proof` and optionally `constraints`, an `answer` and a `verdict`. With
 * `isCandidate`, it is one of several derivations and is never labeled verified, because the others may disagree.
 */
export function renderProof({ proof, constraints, answer, isCandidate, ...result }) {
  const { verified = proof.verified, error = proof.error } = result;
  // "No solution" and "all solutions" are proved results, although no single value is verified.
  const isProved = !verified && ["no_solution", "all_solutions"].includes(result.verdict);
  const renderConstants = (list) => renderLines(list?.map(({ value, source }) => `${value}: ${source}`));
  const renderSection = (title, content) => content && [h("h4", title), content];
  const renderLines = (texts) => texts?.length > 0 && h("pre", texts.join("\n"));
  const values = Object.entries(proof.model ?? {}).map(
    ([name, value]) => `${name} = ${typeof value === "string" ? value : formatInlineJson(value)}`,
  );
  const checks = Object.entries(proof.checks).map(([name, check]) => {
    // A program with several solutions is still verified, so its uniqueness check is shown as open, not failed.
    const failedStyle = proof.verified || isProved ? ["○", "open"] : ["✕", "failed"];
    // Use a gray bullet under an unverified answer, where a green check mark would suggest that it is verified.
    const passedStyle = verified || isCandidate ? ["✓", "passed"] : ["•", "passed", "cancelled"];
    const [symbol, label, tone = label] = { true: passedStyle, false: failedStyle }[check?.passed] ?? [
      "?",
      "undecided",
    ];
    const icon = h(`span.${tone}`, { role: "img", "aria-label": label }, symbol);
    return h("li", icon, h("span", h("b", name), " ", h("span.muted", check?.detail)));
  });
  return h(
    "section.proof",
    { "aria-label": isCandidate ? "Derivation" : "Proof" },
    h(
      "header",
      h("b", isCandidate ? "Derivation" : "Proof"),
      !isCandidate && (verified ? renderBadge("completed", "verified") : renderBadge("failed", "unverified")),
      Object.hasOwn(VERDICT_LABELS, result.verdict) && h("span.muted", VERDICT_LABELS[result.verdict]),
      answer && h("code", answer),
      proof.elapsed_ms > 0 &&
        h("span.muted.last", `${proof.backend} says ${proof.status} in ${formatDuration(proof.elapsed_ms / 1000)}`),
    ),
    error && !isProved && h("p.problem", error),
    h(
      "div.halves",
      h(
        "div",
        renderSection("Constraints", constraints?.source && renderPreformatted(proof.digest, constraints.source)),
        renderSection("Objective", constraints?.objective && renderLines([constraints.objective])),
        renderSection("Givens", renderConstants(constraints?.givens)),
        renderSection("Assumptions", renderConstants(result.assumptions)),
        renderSection("In conflict", renderLines(proof.unsat_core)),
        renderSection("Not applied", renderLines(proof.notes)),
        renderSection("Values", !isProved && renderLines(values)),
        renderSection("Explanation (not checked)", result.explanation && h("p", result.explanation)),
      ),
      h("div", renderSection("Checks", checks.length > 0 && h("ul", checks))),
    ),
  );
}
