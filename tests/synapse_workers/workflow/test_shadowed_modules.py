import json

SHADOWED_MODULE = """
import multiprocessing

def count_letters(word):
    return len(word)

def measure_words(words: list[str]):
    lengths = {}
    for start_method in ("forkserver", "spawn"):
        with multiprocessing.get_context(start_method).Pool(1) as pool:
            lengths[start_method] = pool.map(count_letters, words)
    return lengths
"""


def test_multiprocessing_child_imports_module_named_like_library(fleet):
    fleet.write_file("colorsys.py", SHADOWED_MODULE)
    fleet.write_file(
        "flow.toml",
        'routes = ["measure -> complete"]\n'
        'roles.measure = { call = "colorsys:measure_words", retries = 0, timeout = 60 }',
    )
    fleet.start_worker(fleet.directory / "flow.toml")
    result = fleet.run_command("run", "flow.toml", "--json", "--input", '{"words": ["a", "four"]}')
    assert json.loads(result.stdout)["output"] == {"forkserver": [1, 4], "spawn": [1, 4]}
