// Hash-based routing. The URL fragment, #WORKFLOW/RUN?FILTERS, holds the whole view state, so a reload or a link
// restores the view.

/**
 * Parse the current URL fragment.
 * @returns {object} `workflow`, `run` and one property for each query parameter.
 */
export function getRoute() {
  const [path, query] = location.hash.slice(1).split("?");
  const [workflow, run] = path.split("/");
  return { workflow, run, ...Object.fromEntries(new URLSearchParams(query)) };
}

/**
 * Build the URL fragment of the current route with `changes` applied.
 * @param {object} changes Route properties to set. An empty or null value removes the property.
 * @returns {string}
 */
export function buildHref(changes) {
  const { workflow, run, ...parameters } = { ...getRoute(), ...changes };
  const query = String(new URLSearchParams(Object.entries(parameters).filter(([, value]) => value)));
  return `#${workflow}${run ? `/${run}` : ""}${query && `?${query}`}`;
}

/** Navigate to the current route with `changes` applied, as in `buildHref`. */
export const navigateTo = (changes) => (location.hash = buildHref(changes));
