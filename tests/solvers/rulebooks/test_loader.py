"""Tests loading and static checking of a rulebook, its CSV tables and its solver program."""

import asyncio

import pytest

from neuron_core import UsageError
from solvers import Rulebook, RulebookError
from synapse_workers.check.rulebook_report import check_rulebook
from tests.support.programs import requires_program
from tests.support.rulebooks import (
    BAGGAGE_PATH,
    BOOLEAN,
    DATE,
    INTEGER,
    LEAVE,
    NUMBER,
    build_rulebook,
)


@pytest.mark.parametrize(
    ("toml", "message"),
    [
        (
            LEAVE.replace("decides", "decide"),
            'toml:1: a rulebook has no key "decide". Did you mean "decides"',
        ),
        (LEAVE.replace('"integer"', '"int"'), 'toml:5: fact "months": "int" is not a type'),
        (LEAVE.replace("given", "givn"), 'toml:8: fact "manager" has no key "givn". Did you mean "given"'),
        (LEAVE.replace(">= 12 and", ">= 12 &&"), 'toml:11: cannot read the condition .* Write "and"'),
        (LEAVE.replace("or manager", "or manger"), 'toml:12: "manger" is not a fact.*"manager"'),
        (LEAVE + 'require = ["hours > 0"]', "toml:13: require is inside .define.. Move it"),
        (
            build_rulebook("n", n='{ type = "number", unit = "kgg" }'),
            '"kgg" is not a unit. Did you mean "kg"',
        ),
        (build_rulebook("d", d='{ type = "date" }'), 'for a date, write type = "string", format = "date"'),
        (build_rulebook("d < '1/7/2025'", d=DATE), 'toml:6: "d" is a date .* compared with "1/7/2025"'),
        (
            build_rulebook("zip in t", extra_toml="[tables]\nt = [10115]", zip='"string"'),
            'is text, .* 10115 from "t"',
        ),
        (
            build_rulebook("n in t", extra_toml="[tables]\nt = ['1,000']", n=INTEGER),
            '"n" is a number, .* "1,000"',
        ),
        (build_rulebook("has(n)", n=NUMBER), "would always be true"),
        (build_rulebook("t", extra_toml='[tables]\nt = "absent.csv"'), "toml:8: cannot read .*absent.csv"),
        ('decides = ["x"]\nprogram = "x.py"', "must end in one of"),
    ],
)
def test_load_error_reports_line(write_rulebook, toml, message):
    with pytest.raises(UsageError, match=message):
        Rulebook.load(write_rulebook(toml))


@pytest.mark.parametrize(
    ("csv", "table"),
    [
        ("zone,fee\n1,4.5\n02,7\n", {"1": 4.5, "02": 7}),
        ("Fees\n\nzone;fee\r\nA;4,5\r\nB;1.200,00\r\n", {"A": 4.5, "B": 1200}),
        (",gold,free\nA,1,yes\nB,,no\n", {"A": {"gold": 1, "free": True}, "B": {"free": False}}),
        ("city\nOslo\nLima\n", ["Oslo", "Lima"]),
    ],
)
def test_table_parses_spreadsheet_export(decide, csv, table):
    assert decide(
        build_rulebook("t", extra_toml='[tables]\nt = "t.csv"'), sibling_files={"t_csv": csv}
    ).values == {"result": table}


def test_table_key_ignores_unicode_normalization(decide):
    toml = 'decides = ["fee"]\nfacts.city.from_table = "t"\ntables.t = "t.csv"\ndefine.fee = "t[city]"'
    for city in ("Zürich", "Zu\u0308rich"):
        assert decide(toml, {"city": city}, sibling_files={"t_csv": "city,fee\nZu\u0308rich,5"}).values == {
            "fee": 5
        }


HOLIDAY_RULEBOOK = build_rulebook(
    "any(day in t for day in days)", extra_toml='[tables]\nt = "t.csv"', days=f"[{DATE}]"
)


@pytest.mark.parametrize(
    "rows",
    ["25/12/2025\n01/05/2025", "12/25/2025\n5/1/2025", "25.12.2025\n01.05.2025", "1-May-2025", "2025/05/01"],
)
def test_table_dates_parse_in_locale_formats(decide, rows):
    for day, is_member in {"2025-05-01": True, "2025-05-01T09:30:00Z": True, "2025-01-05": False}.items():
        assert decide(HOLIDAY_RULEBOOK, {"days": [day]}, sibling_files={"t_csv": f"day\n{rows}"}).values == {
            "result": is_member
        }


@pytest.mark.parametrize("cell", ["45778", "01/05/25", "1 May"])
def test_date_lookup_in_non_date_column_is_rejected(write_rulebook, cell):
    with pytest.raises(UsageError, match=f'"days" is a date .* "{cell}" from "t"'):
        Rulebook.load(write_rulebook(HOLIDAY_RULEBOOK, t_csv=f"day\n{cell}\n"))


def test_numeric_keys_select_row_and_column(decide, write_rulebook):
    grid = {"t_csv": "kg,1,2,10\n0.5,3,4,4\n1,5,6,7\n"}
    kg, zone = '{ from_table = "t", type = "number" }', "{ enum = [1, 2, 10] }"
    toml = build_rulebook("row[zone]", extra_toml='row = "t[kg]"\n[tables]\nt = "t.csv"', kg=kg, zone=zone)
    assert decide(toml, {"kg": 1.0, "zone": 10}, sibling_files=grid).values == {"result": 7}
    decision = decide(toml, {"kg": 0.5}, sibling_files=grid, claim="t[kg][zone] <= 4")
    assert (decision.missing, decision.claim) == (["zone"], "valid")
    assert check_rulebook(str(write_rulebook(toml))).proved
    [finding] = check_rulebook(str(write_rulebook(toml.replace("2, 10]", "2, 3]")))).findings
    assert (finding.example["zone"], finding.message.endswith("the table has no entry 3.")) == (3, True)


@pytest.mark.parametrize(("code", "is_member"), [(10115, True), (1067, True), (10116, False)])
def test_membership_in_numeric_column(decide, code, is_member):
    toml = build_rulebook("code in t", extra_toml='[tables]\nt = "t.csv"', code=INTEGER)
    assert decide(toml, {"code": code}, sibling_files={"t_csv": "code\n10115\n01067\n"}).values == {
        "result": is_member
    }


def test_date_and_string_constants_evaluate(decide):
    extra_toml = 'end = 2025-12-25\n[tables]\nstart = 2025-12-01\nhome = "DE"'
    toml = build_rulebook("[days_between(start, end), home]", extra_toml=extra_toml)
    assert decide(toml).values == {"result": [24, "DE"]}


def test_comprehension_iterates_table_rows(decide):
    bands = '[tables]\nbands = { file = "t.csv", rows = true }'
    toml = build_rulebook("max(band.fee for band in bands if kg >= band.from)", extra_toml=bands, kg=NUMBER)
    assert decide(toml, {"kg": 7}, sibling_files={"t_csv": "from,fee\n0,3\n5,8\n20,15\n"}).values == {
        "result": 8
    }


@pytest.mark.parametrize(
    ("csv", "message"),
    [
        ("zone,fee\nA,1\nA,2\n", 't.csv:3: "A" is a duplicate key'),
        ("zone,fee\nA,1\nB,ask\nC,3\n", 't.csv:3: "fee" must be a number'),
        ("day\n01/05/2025\n", 't.csv:2: "01/05/2025" may be 2025-01-05 or 2025-05-01'),
        ("day\n13/05/2025\n05/13/2025\n01/05/2025\n", "t.csv:4: .* may be"),
        ("2025-12-25\n2025-12-26\n", 'starts with "2025-12-25", which is data'),
        ("1,4.5\n2,7\n", 'starts with "1", which is data'),
        ("zone,fee\n", "t.csv has no rows"),
    ],
)
def test_invalid_table_is_rejected(write_rulebook, csv, message):
    with pytest.raises(UsageError, match=message):
        Rulebook.load(write_rulebook(build_rulebook("t", extra_toml='[tables]\nt = "t.csv"'), t_csv=csv))


TIERS = '{ enum = ["gold", "basic"] }'


@pytest.mark.parametrize(
    ("toml", "codes"),
    [
        (LEAVE, []),
        (build_rulebook("b > 0 and ratio > 2", extra_toml='ratio = "a / b"', a=NUMBER, b=NUMBER), []),
        (build_rulebook("a / b", ["b != 0"], a=NUMBER, b=NUMBER), []),
        (build_rulebook("m", n=NUMBER), ["unknown_name"]),
        (build_rulebook("other", extra_toml='other = "result"'), ["circular_definition"]),
        (build_rulebook("n", extra_toml='n = "1"', n=NUMBER), ["repeated_name"]),
        (build_rulebook("n", ["n > 3", "n < 2"], n=NUMBER), ["impossible_require"]),
        (build_rulebook("n", n='{ type = "integer", minimum = 3, maximum = 2 }'), ["impossible_fact"]),
        (build_rulebook("n", ["1 / n > 0"], n=NUMBER), ["failing_definition"]),
        (build_rulebook("n and a", n=NUMBER, a=BOOLEAN), ["failing_definition"]),
        (build_rulebook("max(x for x in xs)", xs='["number"]'), ["failing_definition"]),
        (build_rulebook("tier == 'gld'", tier=TIERS), ["unknown_option"]),
        (
            build_rulebook("any(x.tier in ['gld'] for x in xs)", xs=f"[{{ tier = {TIERS} }}]"),
            ["unknown_option"],
        ),
        (
            build_rulebook("band == 'high'", extra_toml="band = \"'hi' if a else 'lo'\"", a=BOOLEAN),
            ["unknown_option"],
        ),
        (build_rulebook("tier in t", extra_toml="[tables]\nt = ['gold', 'old']", tier=TIERS), []),
        (build_rulebook("n", n=NUMBER, m=NUMBER), ["unused_fact"]),
    ],
)
def test_check_reports_finding_codes(write_rulebook, toml, codes):
    assert [finding.code for finding in check_rulebook(str(write_rulebook(toml))).findings] == codes


def test_check_gives_counterexample_for_failing_definition(write_rulebook):
    path = write_rulebook(
        build_rulebook("fee * 2", extra_toml='fee = "fees[tier]"\n[tables]\nfees = { gold = 1 }', tier=TIERS)
    )
    [finding] = check_rulebook(str(path)).findings
    assert (finding.example, finding.line) == ({"tier": "basic"}, 7)
    with pytest.raises(RulebookError, match='"fee" fails'):
        asyncio.run(Rulebook.load(path).decide(facts=finding.example))


def test_baggage_rulebook_is_proved():
    assert check_rulebook(str(BAGGAGE_PATH)).proved


PROGRAMS = {
    "p_smt2": """
        (declare-datatypes () ((Tier gold basic)))
        (declare-const tier Tier) (declare-const note String) (declare-const rate Real)
        (declare-const bags_kg (Array Int Int)) (declare-const fee Real) (declare-const quiet Bool)
        (assert (> rate 0))
        (assert (= fee (* rate (+ (select bags_kg 0) (select bags_kg 1)) (ite (= tier gold) 1 2))))
        (assert (= quiet (= note "")))
        (check-sat) (get-model) (exit)""",
    "p_mzn": """
        enum Tier = {gold, basic}; Tier: tier; string: note; float: rate; array[int] of int: bags_kg;
        var 0.0..100.0: fee; var bool: quiet;
        constraint rate > 0;
        constraint fee = rate * sum(bags_kg) * (if tier = gold then 1 else 2 endif);
        constraint quiet = (note = "");
        solve satisfy;""",
    "p_pl": """
        fee(F) :- rate(R), R > 0, bags_kg(L), sum_list(L, S), (tier(gold) -> F is R * S ; F is 2 * R * S).
        quiet(Q) :- note('') -> Q = true ; Q = false.""",
}
INJECTION_TEXT = '"); constraint false; % \\(1) \'). fee(0). ") (assert false) ;\n```\nü'
PROGRAM_FACTS = {"tier": "basic", "note": INJECTION_TEXT, "rate": 0.25, "bags": [{"kg": 3}, {"kg": 4}]}


def build_program_rulebook(name):
    facts = f'tier = {TIERS}\nnote = "string"\nrate = "number"\nbags = [{{ kg = {INTEGER} }}]'
    return f'decides = ["fee", "quiet"]\nprogram = "{name.replace("_", ".")}"\n[facts]\n{facts}'


@pytest.mark.parametrize(
    "name",
    [
        "p_smt2",
        pytest.param("p_mzn", marks=requires_program("minizinc")),
        pytest.param("p_pl", marks=requires_program("swipl")),
    ],
)
def test_program_receives_escaped_facts(decide, name):
    decision = decide(
        build_program_rulebook(name), PROGRAM_FACTS, sibling_files=PROGRAMS, claim="fee == 14 * rate"
    )
    assert (decision.values, decision.claim) == ({"fee": 3.5, "quiet": False}, "valid")
    assert decision.proof.is_verified
    conflict = decide(build_program_rulebook(name), PROGRAM_FACTS | {"rate": -1}, sibling_files=PROGRAMS)
    assert (conflict.status, "has no solution" in conflict.because[0].says) == ("conflict", True)


def test_program_needs_every_fact(decide):
    decision = decide(
        build_program_rulebook("p_smt2"), {"tier": "gold", "rate": 1}, sibling_files=PROGRAMS, claim="quiet"
    )
    assert (decision.missing, decision.claim) == (["note", "bags"], "depends")


def test_underdetermined_program_raises(decide):
    underdetermined = {"p_smt2": PROGRAMS["p_smt2"].replace("(= fee", "(> fee")}
    with pytest.raises(RulebookError, match="not proved to determine fee"):
        decide(build_program_rulebook("p_smt2"), PROGRAM_FACTS, sibling_files=underdetermined)


@requires_program("swipl")
def test_positional_prolog_selection_suggests_aggregate(decide):
    toml = 'decides = ["fee"]\nprogram = "p.pl"\nfacts.months = "integer"'
    offers = "offer(30).\noffer(20) :- months(M), M > 12.\nfee(F) :- "
    with pytest.raises(RulebookError, match="use aggregate_all"):
        decide(toml, {"months": 14}, sibling_files={"p_pl": offers + "setof(X, offer(X), [F|_])."})
    decision = decide(
        toml, {"months": 14}, sibling_files={"p_pl": offers + "aggregate_all(min(X), offer(X), F)."}
    )
    assert decision.values == {"fee": 20}


def test_check_reports_failing_program(write_rulebook):
    path = write_rulebook(
        build_program_rulebook("p_smt2"), p_smt2=PROGRAMS["p_smt2"].replace("(> rate", "(> rat")
    )
    assert [finding.code for finding in check_rulebook(str(path)).findings] == ["failing_program"]


@pytest.mark.parametrize(("rule", "result"), [("day >= t[city].since", False), ("fees[t[city].zone]", 7)])
def test_table_column_types_are_independent(decide, write_rulebook, rule, result):
    table = {"t_csv": "city,zone,region,since\nOslo,1,North,2025-01-01\nLima,2,South,2025-06-01\n"}
    extra_toml = '[tables]\nt = "t.csv"\nfees = { 1 = 5, 2 = 7 }'
    toml = build_rulebook(rule, extra_toml=extra_toml, city='{ from_table = "t" }', day=DATE)
    assert decide(toml, {"city": "Lima", "day": "2025-03-01"}, sibling_files=table).values == {
        "result": result
    }
    assert check_rulebook(str(write_rulebook(toml))).proved
