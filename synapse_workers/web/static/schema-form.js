// Generates form controls from a JSON Schema. The controls edit an object in place.

import { parseJson } from "./api.js";
import { h, isObject } from "./dom.js";

const MAX_DEPTH = 3;
const JSON_NUMBER_PATTERN = /^-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?$/;
const EMPTY_VALUES = { string: "", array: [], null: null };

/** Resolve a local `$ref` against `root`, or unwrap an `anyOf` of one schema and null. */
function resolveSchema(schema, root) {
  const { $ref, anyOf, ...siblingKeywords } = isObject(schema) ? schema : {};
  const options = anyOf?.filter((option) => option.type !== "null");
  const pointerSegments = $ref?.startsWith("#") && $ref.split("/").slice(1);
  if (pointerSegments) return { ...pointerSegments.reduce((part, name) => part?.[name], root), ...siblingKeywords };
  return options?.length === 1 ? { ...resolveSchema(options[0], root), ...siblingKeywords } : siblingKeywords;
}

function getSchemaType({ type, properties }) {
  const types = [type ?? (properties ? "object" : [])].flat().filter((name) => name !== "null");
  return types.length === 1 ? types[0] : "any";
}

/**
 * Build the initial form value for `schema`, from its default, const or first example, or else from empty values.
 * Numbers and choices stay undefined, because a wrong prefilled one could go unnoticed. `root` and `depth` are for
 * recursion.
 */
export function buildInitialValue(schema, root = schema, depth = 0) {
  const resolvedSchema = resolveSchema(schema, root);
  const suggested = resolvedSchema.default ?? resolvedSchema.const ?? resolvedSchema.examples?.[0];
  if (suggested !== undefined) return structuredClone(suggested);
  if (depth > 0 && (getSchemaType(resolvedSchema) !== "object" || depth > MAX_DEPTH))
    return resolvedSchema.enum ? undefined : structuredClone(EMPTY_VALUES[getSchemaType(resolvedSchema)]);
  const entries = (resolvedSchema.required ?? []).map((name) => [
    name,
    buildInitialValue(resolvedSchema.properties?.[name], root, depth + 1),
  ]);
  return Object.fromEntries(entries.filter(([, value]) => value !== undefined));
}

/**
 * Create a labeled control, or a nested fieldset, for each property of `schema`.
 * @param {object} schema The JSON Schema of an object.
 * @param {object} values The object that the controls edit in place.
 * @param {Function} onChange Called after each edit of `values`.
 * @param {object} [root] The schema that references are resolved against.
 * @param {number} [depth] The nesting level. From `MAX_DEPTH` on, an object is edited as JSON text.
 * @returns {HTMLElement[]}
 */
export function renderSchemaFields(schema, values, onChange, root = schema, depth = 0) {
  const { properties = {}, required = [] } = resolveSchema(schema, root);
  return Object.entries(properties).map(([name, propertySchema]) => {
    const [resolvedSchema, isOptional] = [resolveSchema(propertySchema, root), !required.includes(name)];
    const value = Object.hasOwn(values, name) ? values[name] : undefined;
    const setValue = (newValue) => {
      if (newValue === undefined) delete values[name];
      else Object.defineProperty(values, name, { value: newValue, enumerable: true, configurable: true });
      onChange();
    };
    const isGroup = resolvedSchema.properties && depth < MAX_DEPTH && (value === undefined || isObject(value));
    const typeLabel =
      resolvedSchema.enum || isGroup
        ? ""
        : getSchemaType(resolvedSchema) === "any"
          ? "JSON"
          : getSchemaType(resolvedSchema);
    const caption = [name, " ", h("span.muted", [isOptional && "optional", typeLabel].filter(Boolean).join(" "))];
    if (!isGroup)
      return h(
        "label.field",
        h("span", caption),
        renderControl(resolvedSchema, value, isOptional, setValue),
        resolvedSchema.description && h("small.muted", resolvedSchema.description),
      );
    const nestedValues = value ?? {};
    const onNestedChange = () =>
      setValue(isOptional && Object.values(nestedValues).every((part) => part === "") ? undefined : nestedValues);
    return h(
      "fieldset",
      h("legend", caption),
      renderSchemaFields(resolvedSchema, nestedValues, onNestedChange, root, depth + 1),
    );
  });
}

function renderControl(schema, value, isOptional, setValue) {
  const type = getSchemaType(schema);
  const choices = schema.enum ?? (type === "boolean" && [true, false]);
  const json = JSON.stringify(value) ?? "";
  if (choices) {
    const renderOption = (choice) =>
      h(
        "option",
        { selected: JSON.stringify(choice) === json || null },
        typeof choice === "string" ? choice : JSON.stringify(choice),
      );
    return h(
      "select",
      { input: ({ target }) => setValue(choices[target.selectedIndex - 1]) },
      h("option"),
      choices.map(renderOption),
    );
  }
  const renderTextarea = (kind, text, input, placeholder) => {
    const element = h(`textarea.${kind}`, { rows: 1, spellcheck: false, input, placeholder });
    // Bypass h(), which would escape control characters and so change the submitted value.
    element.textContent = text;
    return element;
  };
  if (type === "string") {
    return renderTextarea("text", typeof value === "string" ? value : json, ({ target }) =>
      setValue(isOptional && !target.value ? undefined : target.value),
    );
  }
  if (type === "number" || type === "integer") {
    // Send a number with exactly the typed digits. Send other text as a string, for the server to reject.
    const parseNumber = (text) =>
      JSON_NUMBER_PATTERN.test(text) ? (JSON.rawJSON?.(text) ?? Number(text)) : text || undefined;
    const input = ({ target }) => setValue(parseNumber(target.value.trim()));
    return h("input", { inputmode: "decimal", value: typeof value === "string" ? value : json, input });
  }
  const input = ({ target }) => {
    try {
      setValue(target.value.trim() ? parseJson(target.value) : undefined);
      target.setCustomValidity("");
    } catch {
      target.setCustomValidity('Write JSON, such as ["a", "b"], {"a": 1} or "text" in quotes.');
    }
  };
  return renderTextarea("json", json, input, "JSON");
}
