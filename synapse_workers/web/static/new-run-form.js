// The form that starts a run. Its generated fields and its JSON text are two views of one draft, which is kept in
// sessionStorage and so survives a reload.

import { createIdempotencyKey, getJson, parseJson, postJson } from "./api.js";
import { $, isObject } from "./dom.js";
import { buildInitialValue, renderSchemaFields } from "./schema-form.js";

const formatJson = (value) => JSON.stringify(value, null, 2);

/**
 * Open the dialog that starts a run.
 * @param {object} workflow The workflow's graph, with its input schema.
 * @param {object | undefined} input The input to prefill. By default, the saved draft.
 * @param {Function} onStarted Called with the new run.
 */
export function openRunForm(workflow, input, onStarted) {
  const storageKey = `draft ${workflow.name}`;
  // `draft.key` and `draft.sent` are the idempotency key and the body of a submission that got no response.
  const draft = JSON.parse(sessionStorage.getItem(storageKey)) ?? {
    text: formatJson(buildInitialValue(workflow.input)),
  };
  const saveDraft = (changes) => {
    Object.assign(draft, changes);
    try {
      sessionStorage.setItem(storageKey, JSON.stringify(draft));
    } catch {
      // The draft exceeds the storage quota. It can still be submitted.
    }
  };
  const onTextEdited = (text) => {
    saveDraft({ text });
    $("start-problem").textContent = "";
  };

  function renderFields() {
    let values;
    try {
      values = parseJson($("input").value);
    } catch {
      // The JSON is incomplete. The fields are disabled below, so that they cannot overwrite it.
    }
    $("fields").disabled = !isObject(values);
    const onFieldChanged = () => onTextEdited(($("input").value = formatJson(values)));
    $("fields").replaceChildren(...renderSchemaFields(workflow.input, isObject(values) ? values : {}, onFieldChanged));
    $("fields").hidden = !$("fields").childElementCount;
  }

  const findRunByKey = (key) =>
    getJson(`api/runs?${new URLSearchParams({ workflow: workflow.name, key })}`).then(
      (page) => page.runs[0],
      () => undefined,
    );

  async function submitRun() {
    const text = $("input").value;
    const unconfirmedText = draft.sent;
    saveDraft({ key: draft.key ?? createIdempotencyKey(), sent: unconfirmedText ?? text });
    try {
      // Send the text unparsed: no number is rounded, and the server's error message names the invalid field.
      const run = await postJson(`api/workflows/${workflow.name}/runs`, text, draft.key);
      saveDraft({ key: undefined, sent: undefined });
      onStarted(run);
      return $("start").close();
    } catch (error) {
      if (error.isOutcomeUnknown)
        return `${error.message} The run may have started. Press again: it will not start twice.`;
      // The server refuses a key that comes with other input, so the unconfirmed request may have used this one.
      const earlierRun = unconfirmedText && (await findRunByKey(draft.key));
      if (earlierRun || !unconfirmedText) saveDraft({ key: undefined, sent: undefined });
      if (!earlierRun) return error.message;
      onStarted(earlierRun);
      return `Your earlier press did start run ${earlierRun.run_id.slice(0, 8)}, with the input as it was then. Press again to start another with this one.`;
    }
  }

  $("start-title").textContent = `New run of ${workflow.name}`;
  $("input").value = input ? formatJson(input) : draft.text;
  $("input").oninput = () => {
    onTextEdited($("input").value);
    renderFields();
  };
  renderFields();
  $("start-problem").textContent = "";
  $("start-close").onclick = () => $("start").close();
  $("start-form").onsubmit = async (event) => {
    event.preventDefault();
    $("start-run").disabled = true;
    $("start-problem").textContent = (await submitRun()) ?? "";
    $("start-run").disabled = false;
  };
  $("start").showModal();
}
