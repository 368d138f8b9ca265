"""Tests of the compiler from orderings and if-then facts to SMT-LIB, through the agent."""

import json

import pytest

from tests.support.scripted_model import ScriptedModel
from tests.support.solver_replies import ScriptedGenerator, solve_problem

SHELF_INTRODUCTION = "A red book, a blue book and a green book stand on a shelf. "
SHELF_FACTS = ["The red book is to the left of the blue book", "The green book is the second from the right"]
BOOKS = ["red book", "blue", "green book"]
OPTIONS = "\n1. The blue book is the leftmost\n2. The red book is the leftmost"
PET_FACTS = ["Wumpuses are shy", "Every shy is not loud", "Each cat is loud", "Rex is a wumpus"]


def solve_logic(problem, facts, answer, things=()):
    reply = json.dumps({"facts": facts, "things": things, "answer": answer})
    return solve_problem(ScriptedGenerator(reply), problem, max_proposals=1)


def join_sentences(facts):
    return ". ".join(facts) + ". "


@pytest.mark.parametrize(
    ("question", "answer", "values"),
    [
        ("Which is last?", ["Which book is the rightmost"], {"which": "blue"}),
        ("Is red first?", ["The red book is not the leftmost"], {"answer": False}),
        ("Is red first?", ["Is the red book the leftmost?"], {"answer": True}),
        ("Where is each?", ["red book", "blue"], {"red_book_place": 1, "blue_place": 3}),
        (OPTIONS, ["Which is true"], {"choice": 2}),
    ],
)
def test_ordering_answers_each_kind_of_question(question, answer, values):
    assert (
        solve_logic(
            SHELF_INTRODUCTION + join_sentences(SHELF_FACTS) + question, SHELF_FACTS, answer, BOOKS
        ).values
        == values
    )


@pytest.mark.parametrize(
    ("statement", "values"),
    [("Rex is loud", {"answer": False}), ("Rex is not a cat", {"answer": True}), ("Rex is green", {})],
)
def test_if_then_facts_decide_only_entailed_statements(statement, values):
    assert (
        solve_logic(f"{join_sentences(PET_FACTS)}True or false? {statement}.", PET_FACTS, [statement]).values
        == values
    )


@pytest.mark.parametrize(
    ("facts", "statement", "answer"),
    [
        ("No mammal has gills. Moby is a mammal", "Moby has gills", False),
        ("All big birds can fly. Pip is a big bird", "Pip cannot fly", False),
        ("If it rains, the match is off. The match was not off", "It rains", False),
        ("If someone is big and likes fish then they purr. Bo is big. Bo likes fish", "Bo purrs", True),
        (
            "If someone is big and likes fish then they purr. Bo is big. Al is red and likes fish",
            "Bo purrs",
            None,
        ),
        ("Ann likes tea or coffee. Ann doesn't like tea", "Ann likes coffee", True),
        ("The lamp is on only if the switch is up. The lamp is on", "The switch is up", True),
        ("The lamp is on only if the switch is up. The switch is up", "The lamp is on", None),
        ("If the cat chases then the cat is tired. The cat is chased", "The cat is tired", None),
        ("Every dog is a mammal. Every mammal is warm", "Every dog is warm", True),
        ("No mammal has gills. Moby is a mammal", "Does Moby have gills", False),
        ("If it rains, the old road is wet. It rains", "Is the old road wet", True),
        ("Rex is a dog. Rex is loud", "Every dog is loud", None),
        ("Some dogs are loud", "Some dogs are not loud", None),
    ],
)
def test_facts_with_any_verb_prove_only_what_they_entail(facts, statement, answer):
    result = solve_logic(f"{facts}. True or false? {statement}.", facts.split(". "), [statement])
    assert result.values.get("answer") is answer


@pytest.mark.parametrize(
    ("problem_sentence", "model_fact"),
    [
        ("Some dogs are loud", "Every dog is loud"),
        ("If Rex is loud, Rex is a dog", "If Rex is a dog then Rex is loud"),
        ("Rex is a dog only if Rex is not loud", "If Rex is a dog then Rex is loud"),
        ("Rex is big or loud", "Rex is big and loud"),
        ("Rex is big but not loud", "Rex is big and loud"),
    ],
)
def test_fact_stronger_than_its_sentence_is_omitted(problem_sentence, model_fact):
    result = solve_logic(
        f"Rex is a dog. {problem_sentence}. Is Rex loud?", ["Rex is a dog", model_fact], ["Rex is loud"]
    )
    assert (result.verified, result.proof.undetermined) == (False, ("answer",))


def test_conditional_may_be_paraphrased():
    facts = [
        "If the road is icy and the tyre is worn then the bus is late",
        "The bus is not late",
        "The tyre is worn",
    ]
    paraphrase = "The bus is late whenever the road is icy and its tyre is worn."
    problem = f"{paraphrase} {join_sentences(facts[1:])}Is the road icy?"
    assert solve_logic(problem, facts, ["The road is icy"]).values == {"answer": False}


@pytest.mark.parametrize(
    "unsupported_fact",
    ["The red book is the leftmost", "The blue book is to the left of the red book", "x) (assert false"],
)
def test_unsupported_fact_is_omitted(unsupported_fact):
    result = solve_logic(
        SHELF_INTRODUCTION + join_sentences(SHELF_FACTS[:1]) + OPTIONS,
        [SHELF_FACTS[0], unsupported_fact],
        ["Which is true"],
        BOOKS,
    )
    assert (result.verified, result.proof.undetermined) == (False, ("choice",))


def test_asked_statement_is_not_used_as_fact():
    problem = f"{join_sentences(PET_FACTS)}True or false? Rex is green."
    assert not solve_logic(problem, [*PET_FACTS, "Rex is green"], ["Rex is green"]).verified


def test_mixed_scales_are_rejected():
    facts = [SHELF_FACTS[0], "The green book is the oldest"]
    assert (
        "another way" in solve_logic(SHELF_INTRODUCTION + join_sentences(facts), facts, ["blue"], BOOKS).error
    )


def test_small_model_gets_logic_prompt_for_problem_without_quantities():
    reply = json.dumps({"facts": SHELF_FACTS, "things": BOOKS, "answer": ["Which is true"]})
    with ScriptedModel([reply]) as server:
        assert solve_problem(
            server.create_model("qwen2.5:1.5b"), SHELF_INTRODUCTION + join_sentences(SHELF_FACTS) + OPTIONS
        ).values == {"choice": 2}
    assert "facts" in server.requests[0]["response_format"]["json_schema"]["schema"]["required"]
