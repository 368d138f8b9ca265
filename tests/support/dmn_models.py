"""Builds the XML of small DMN models."""

from xml.sax.saxutils import escape

DMN_1_5 = "https://www.omg.org/spec/DMN/20230324/MODEL/"


def build_text(tag, text, attributes=""):
    """Return an element with `tag` whose FEEL text is `text`."""
    return f"<{tag} {attributes}><text>{escape(text)}</text></{tag}>"


def build_input(name, type_name="number"):
    """Return an `inputData` element."""
    return f'<inputData name="{name}"><variable name="{name}" typeRef="{type_name}"/></inputData>'


def build_literal(name, text):
    """Return a decision whose logic is the expression `text`."""
    return f'<decision name="{name}">{build_text("literalExpression", text)}</decision>'


def build_table(name, inputs, rows, policy="UNIQUE", outputs="<output/>", requires=None):
    """Return a decision with a table. Each rule is on its own line.

    Args:
        name: The decision's name and id.
        inputs: For each input, its expression, or a tuple of its expression and its allowed values.
        rows: The input entries and then the output entries of each rule, separated by "|".
        policy: The hit policy, followed by any aggregator after a colon.
        outputs: The XML of the output columns.
        requires: The id of a required decision.
    """
    hit_policy, _, aggregation = policy.partition(":")
    parts = [f'<decision id="{name}" name="{name}">']
    if requires:
        parts += [f'<informationRequirement><requiredDecision href="#{requires}"/></informationRequirement>']
    parts += [f'<decisionTable hitPolicy="{hit_policy}" aggregation="{aggregation}">']
    for column in inputs:
        expression, allowed = (column, "") if isinstance(column, str) else column
        parts += ["<input>", build_text("inputExpression", expression)]
        parts += [build_text("inputValues", allowed), "</input>"]
    parts += [outputs]
    for row in rows:
        entries = (
            build_text("inputEntry" if index < len(inputs) else "outputEntry", text)
            for index, text in enumerate(row.split("|"))
        )
        parts += ["\n<rule>", *entries, "</rule>"]
    return "".join([*parts, "</decisionTable></decision>"])


def build_model(*elements, namespace=DMN_1_5):
    """Return a document that has each of `elements` on a new line, from line 2."""
    return "\n".join([f'<definitions xmlns="{namespace}" name="model">', *elements, "</definitions>"])


SHIPPING = build_model(
    build_input("Parcel Weight"),
    build_input("Zone", "string"),
    build_table("Size Class", ["Parcel Weight"], ['<= 2|"small"', '> 2|"large"']),
    build_table(
        "Shipping Fee",
        ["Size Class", ("Zone", '"home", "abroad"')],
        ['"small"|-|4.5', '"large"|"home"|9', '"large"|"abroad"|10 + 0.1 * Parcel Weight'],
    ),
)
"""A model in which one decision depends on another, and `Zone` matters only for a large parcel."""
