"""Generates small random workflows that combine every kind of role, with candidate guarantees."""

import json

from synapse_workers.workflow.loader import read_workflow
from tests.support import recording_functions

SMALL_INTEGER = {"type": "integer", "minimum": 0, "maximum": 2}
FIELDS = {"x": SMALL_INTEGER, "y": SMALL_INTEGER, "tag": "string"}
LIST_FIELD = {"xs": {"type": "array", "items": SMALL_INTEGER, "maxItems": 2}}
SOLVER_PROGRAM = "(declare-const x Int) (assert (= (* 2 x) 4))"
RULEBOOK = {
    "decides": ["amount"],
    "require": ["x + y < 4"],
    "facts": {"x": SMALL_INTEGER, "y": SMALL_INTEGER},
}


def format_reference(name):
    """Return the reference to the function or model `name` in `recording_functions`."""
    return f"{recording_functions.__name__}:{name}"


def load_files(files, directory):
    """Write `files`, which maps stems to TOML documents, to `directory`, and return the workflow "r"."""
    for stem, document in files.items():
        lines = (f"{key} = {_format_toml(value)}\n" for key, value in document.items())
        (directory / f"{stem}.toml").write_text("".join(lines))
    return read_workflow(directory / "r.toml")


def _format_toml(value):
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {_format_toml(item)}" for key, item in value.items()) + " }"
    return f"[{', '.join(map(_format_toml, value))}]" if isinstance(value, list) else json.dumps(value)


def generate_files(rng):
    """Return the TOML documents, by stem, of a workflow "r", any child "c", and their rulebooks."""
    files, has_child = {}, rng.random() < 0.2
    conditions = [
        f"x {rng.choice(['<', '<=', '==', '!=', '>'])} 1",
        f"{rng.choice('xy')} {rng.choice(['<', '>', '==', '!=', '<='])} {rng.choice('12y')}",
    ]
    if has_child:
        _WorkflowGenerator(rng, files, "c", conditions).add_workflow(rng.randint(1, 2))
    _WorkflowGenerator(rng, files, "r", conditions).add_workflow(rng.randint(2, 3 if has_child else 4))
    return files


class _WorkflowGenerator:
    """Adds the workflow `name` to `files`.

    Rules, approvals and guarantees share the same few `conditions`, so that many guarantees are nearly true.
    Each `_generate_*_role` method returns a role and its ordinary outcomes.
    """

    def __init__(self, rng, files, name, conditions):
        self.rng, self.files, self.name, self.conditions = rng, files, name, conditions
        self.roles, self.routes, self.targeted_guarantees = {}, [], []
        self.has_child = "c" in files

    def add_workflow(self, stage_count):
        rng, names = self.rng, [f"{self.name}{index}" for index in range(stage_count)]
        child_index = rng.randrange(stage_count) if self.has_child else None
        self.routes.append(f"start -> {names[0]}")
        for index, name in enumerate(names):
            targets = [*names[index + 1 : index + 3], "complete"]
            if index > 1 and index != child_index and rng.random() < 0.25:
                self._add_window(name, names[:index], targets)
                continue
            generators = [self._generate_child_role] if index == child_index else self._list_generators()
            if index == stage_count - 1 and index != child_index and rng.random() < 0.5:
                generators = [self._generate_function_role]
            if index == 0 and index != child_index and rng.random() < 0.25:
                generators = [self._generate_gate_role]
            role, outcomes = rng.choice(generators)(name)
            self.roles[name] = role
            self._add_common_keys(name, role)
            self._add_targeted_guarantees(name, role)
            self._add_routes(name, outcomes, names[: index + 1], targets)
        self.files[self.name] = {
            "input": self._generate_input_schema(),
            "routes": list(dict.fromkeys(self.routes)),
            "roles": self.roles,
            "guarantees": [
                {"name": f"{self.name}-g{index}", **self._generate_guarantee()}
                for index in range(3 if self.name == "r" else 1)
            ],
        }

    def _draw(self, probability, **keys):
        """Return `keys` with the given `probability`, and otherwise no key."""
        return keys if self.rng.random() < probability else {}

    def _choose_condition(self):
        return self.rng.choice([self.conditions[0], *self.conditions])

    def _choose_carry(self):
        return self.rng.choice([True] * 8 + [["x", "y", "xs", "tag"], ["x"]])

    def _list_generators(self):
        generators = [self._generate_gate_role, self._generate_function_role, self._generate_llm_role] * 6
        generators += [self._generate_agent_role] * 6 + [self._generate_tool_rule_role] * 3
        generators += [self._generate_wait_role] * 3
        if self.name == "c":
            return [*generators, self._generate_recursive_role]
        return [*(generators + [self._generate_rulebook_role] * 2) * 2, self._generate_solve_role]

    def _generate_input_schema(self):
        rng = self.rng
        if self.name == "c":
            return rng.choice([FIELDS, FIELDS, format_reference("Fields"), format_reference("ClampedFields")])
        schema = {**FIELDS, **LIST_FIELD, "secret": "string"}
        schema["meta"] = rng.choice(["object", {"secret": "string"}])
        if any("solve" in role for role in self.roles.values()):
            return {**schema, "language": "string", "source": "string"}
        return format_reference("RunInput") if rng.random() < 0.35 else schema

    def _generate_gate_role(self, name):
        last_rule = {"outcome": "b", **self._draw(0.1, when=self._choose_condition())}
        return {"rules": [{"when": self._choose_condition(), "outcome": "a"}, last_rule]}, ["a", "b"]

    def _generate_output_keys(self):
        outputs = [
            {name: FIELDS.get(name, SMALL_INTEGER)} for name in ("x", "y", "tag", "tag", "z", "z", "z")
        ]
        outputs += [{"x": SMALL_INTEGER, "secret": "string"}, format_reference("ClampedFields")]
        return {"output": self.rng.choice(outputs), "carry": self._choose_carry(), **self._generate_retries()}

    def _generate_retries(self):
        return {"retries": self.rng.choice([0, 0, 1])}

    def _generate_function_role(self, name):
        suffix = self.rng.choice(["payload"] * 3 + ["keywords", "model", "clamped_model"])
        role = {"call": format_reference(f"receive_{suffix}"), **self._generate_output_keys()}
        return role | self._generate_for_each(0.2), ["done"]

    def _generate_for_each(self, probability):
        if self.name == "c":
            return {}
        return self._draw(probability, for_each={"list": "xs", "item": self.rng.choice(["item", "x"])})

    def _generate_tool_rule_role(self, name):
        rng, tool_name = self.rng, self.rng.choice(["credit", "refund", "reserve"])
        arguments = {"n": rng.choice(["x", "x", "min(x, y)", "y // x"]), **self._draw(0.7, tag="tag")}
        rule = {"when": self._choose_condition(), "tool": format_reference(tool_name), "arguments": arguments}
        role = {"rules": [rule, {}], **self._generate_output_keys(), "output": FIELDS}
        return role | self._generate_tool_guards(name, tool_name, rule["when"].replace("y", "1")), ["done"]

    def _generate_llm_role(self, name):
        rng = self.rng
        fields = rng.choice([{}, {}, {"x": SMALL_INTEGER}, {"tag": "string"}])
        output = format_reference("Reply") if rng.random() < 0.25 else {"v": {"enum": ["a", "b"]}, **fields}
        role = {"prompt": "p", "output": output, "outcome_field": "v", "carry": self._choose_carry()}
        visible_fields = rng.choice([["x"], ["x"], ["x", "tag"], ["meta"], ["error"]])
        return role | self._generate_retries() | self._draw(0.85, sees=visible_fields), ["a", "b"]

    def _generate_agent_role(self, name):
        rng, (role, outcomes) = self.rng, self._generate_llm_role(name)
        tool_name = rng.choice(["credit", "refund", "reserve", "transfer", "transfer"])
        condition = self.conditions[0]
        role |= {"tools": [format_reference(tool_name)]} | self._generate_tool_guards(
            name, tool_name, condition
        )
        argument = "order.n" if tool_name == "transfer" else "n"
        requirements = [
            f"not has({argument}) or {condition.replace('x', argument)}",
            condition.replace("x", argument),
            f"calls.{tool_name} == 0",
            f"{argument} == input.x",
        ]
        role["policies"] = [
            {"tool": tool_name, "require": requirement}
            for requirement in rng.sample(requirements, rng.randint(1, 2))
        ]
        return role | self._draw(0.2, finish={"require": f"(v == 'a') == (calls.{tool_name} > 0)"}), outcomes

    def _generate_tool_guards(self, name, tool_name, condition):
        """Add candidate guarantees on the calls of `tool_name`, and maybe return an `approval` for them."""
        at, prefix = f"{name}.{tool_name}", "order." if tool_name == "transfer" else ""
        condition, form = condition.replace("x", f"{prefix}n"), {"n": SMALL_INTEGER}
        approval = {"tools": [tool_name], "timeout": 10, **self._draw(0.6, when=f"not ({condition})")}
        approval |= self._draw(0.6, form={"order": form} if prefix else form)
        self.targeted_guarantees += [
            {"at": at, "require": condition},
            {"at": at, "require": f"{condition} or approved('{at}')"},
            {"at": at, **self.rng.choice([{"at_most": 1}] * 2 + [{"not_from_model": [f"{prefix}tag"]}])},
        ]
        return self._draw(0.4, approval=approval)

    def _generate_wait_role(self, name):
        rng = self.rng
        if rng.random() < 0.3:
            return {"wait": {"for": 5}}, ["done"]
        signals = {rng.choice("xyz"): SMALL_INTEGER, "s": format_reference("ClampedFields")}
        waits_for_any = rng.random() < 0.5
        wait = {"signals": signals, "any": waits_for_any, "timeout": 20}
        return {"wait": wait}, [*signals] if waits_for_any else ["done"]

    def _generate_solve_role(self, name):
        return {"solve": {"backend": "z3"}, "carry": self._choose_carry()}, ["verified"]

    def _generate_rulebook_role(self, name):
        definition = self.rng.choice(["min(x, y)", "x if y > 0 else 0", "max(x - y, 0)", "max(x, y)"])
        self.files[f"{name}-rules"] = {**RULEBOOK, "define": {"amount": definition}}
        rulebook = self.rng.choice(
            [{}, {"facts": "{'x': x, 'y': y}"}, {"facts": "{'x': x}", "text": "'The y is 1.'"}]
        )
        role = {"rulebook": {"file": f"{name}-rules.toml", **rulebook}, "carry": True}
        return role, ["decided", "needs_facts", "conflict"]

    def _generate_child_role(self, name):
        rng = self.rng
        if rng.random() < 0.25:
            role, outcomes = self._generate_llm_role(name)
            return role | {"tools": ["workflow:c.toml"]}, outcomes
        role = {"rules": [{"tool": "workflow:c.toml"}]} if rng.random() < 0.2 else {"workflow": "c.toml"}
        return role | self._generate_for_each(0.2) | {"carry": rng.random() < 0.7, "retries": 0}, ["done"]

    def _generate_recursive_role(self, name):
        return {"workflow": "c.toml", "max_visits": 1, "carry": True, "retries": 0}, ["done", "exhausted"]

    def _add_common_keys(self, name, role):
        rng = self.rng
        if "approval" not in role and rng.random() < (0.5 if "call" in role else 0.25):
            condition = self._choose_condition()
            role["approval"] = {
                "timeout": 10,
                **self._draw(0.6, when=f"not ({condition})"),
                **self._draw(0.6, form={rng.choice("xxxy"): SMALL_INTEGER}),
                **self._draw(0.2, assignee="'board' if x > 1 else 'team'"),
            }
        inputs = [{"x": {**SMALL_INTEGER, "maximum": 1}}, format_reference("ClampedFields")]
        role |= self._draw(0.1, input=rng.choice(inputs))
        limits = [{"concurrency": 1}, {"concurrency": 1, "key": "x"}, {"per_minute": 2}]
        role |= self._draw(0.12, limit=rng.choice(limits))

    def _add_targeted_guarantees(self, name, role):
        """If `role` has a function, add the candidate guarantees that the roles so far make plausible."""
        for other_name, other in self.roles.items() if "call" in role else ():
            approval, guarantees = other.get("approval", {"tools": []}), []
            if "tools" not in approval:
                exemption = approval.get("when", "not False").removeprefix("not ")
                condition = self.rng.choice([exemption, exemption, "False"])
                fields = self.rng.choice(["", ", x"])
                guarantees.append({"require": f"{condition} or approved('{other_name}'{fields})"})
            if "outcome" in other.get("rules", [{}])[0]:
                guarantees += [{"require": other["rules"][0]["when"]}] * 3
            if "prompt" in other:
                guarantees.append({"not_from_model": ["tag"]})
            self.targeted_guarantees += [{"at": name, **guarantee} for guarantee in guarantees]

    def _add_routes(self, name, outcomes, cycle_targets, targets):
        """Route the role `name` to later `targets`, and sometimes back to one of `cycle_targets`."""
        rng, role = self.rng, self.roles[name]
        edges = [(outcomes[0], targets[0]), *((outcome, rng.choice(targets)) for outcome in outcomes[1:])]
        edges += [(rng.choice(outcomes), rng.choice(targets))] * (rng.random() < 0.12)
        exceptional_outcomes = ["failed", *["denied", "timeout"] * ("approval" in role)]
        exceptional_outcomes += ["timeout"] * ("signals" in role.get("wait", ()))
        edges += [(outcome, rng.choice(targets)) for outcome in exceptional_outcomes if rng.random() < 0.35]
        if len(edges) > 1 and "max_visits" not in role and rng.random() < 0.15:
            role["max_visits"] = rng.choice([1, 2, 2, 3])
            edges[-1] = (edges[-1][0], rng.choice(cycle_targets))
            edges += [("exhausted", rng.choice(targets))] * (rng.random() < 0.8)
        self.routes += [f"{name} -> {target} [when={outcome}]" for outcome, target in edges]
        if "rulebook" in role:
            self.targeted_guarantees += [
                {"at": targets[0], "require": f"not has(values.amount) or values.amount <= {bound}"}
                for bound in rng.sample(["x", "y", "1"], 2)
            ]

    def _add_window(self, name, earlier_names, targets):
        """Add the window `name`, and a role after it that restores the payload's usual fields."""
        rng, sources = self.rng, earlier_names[-2:]
        source, successor = rng.choice(sources), f"{name}f"
        self.roles[name] = {"aggregate": {"timeout": rng.choice([15, 600, 600])}}
        self.roles[successor] = {
            "call": format_reference("receive_payload"),
            "output": FIELDS | LIST_FIELD,
            "carry": rng.random() < 0.5,
            "retries": 0,
        }
        self.routes += [f"{source} -> {name} [when=*]" for source in sources]
        self.routes += [f"{name} -> {successor}", f"{successor} -> {targets[0]}"]
        self.routes += [f"{name} -> {successor} [when=timeout]"] * (rng.random() < 0.4)
        self.targeted_guarantees += [
            {"at": successor, "not_from_model": [f"{source}.tag"]},
            {"at": successor, "require": self.conditions[0].replace("x", f"{source}.x")},
        ]
        if "approval" in self.roles[source]:
            require = f"approved('{source}', {source}.x)"
            self.targeted_guarantees += [{"at": successor, "require": require}] * 2

    def _generate_guarantee(self):
        rng, roles = self.rng, self.roles
        if self.targeted_guarantees and rng.random() < 0.6:
            return self.targeted_guarantees.pop(rng.randrange(len(self.targeted_guarantees)))
        names = [name for name, role in roles.items() if "aggregate" not in role]
        at = rng.choice([*names, *[name for name in names if "call" in roles[name]] * 3, "complete"])
        condition = self._choose_condition()
        candidates = [
            {"at": at, "require": condition},
            {"at": at, "at_most": rng.choice([1, 1, 2])},
            {
                "at": at,
                "after": [rng.choice([name for name in roles if name < at or at == "complete"] or [at])],
            },
            {"at": at, "not_from_model": ["tag"]},
        ]
        if self.name == "r" and (self.has_child or any("prompt" in role for role in roles.values())):
            candidates.append({"hidden_from_models": ["secret"]})
        for name in names:
            if "tools" not in roles[name].get("approval", ["tools"]):
                candidates += [
                    {"at": at, "require": f"{condition} or approved('{name}'{fields})"}
                    for fields in ("", ", x")
                ]
        return rng.choice(candidates)
