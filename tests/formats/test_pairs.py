import json
import re

from recordkit import compare, evaluate, export
from recordkit.page.encoding import as_json
from recordkit.viewer import answers
from recordkit.viewer.library import Snapshot


def test_the_viewer_and_an_export_list_pairs_alike_with_the_seeds_of_their_starts(tmp_path):
    seeds = [3, 4, 2**60 + 1]
    a, b = (
        evaluate(lambda _, push=push: push, "CartPole-v1", tmp_path, tag=f"{push}", starts=seeds)
        for push in (0, 1)
    )
    a.label(seed=7)  # In a query, this label outranks the seed of the start.
    served = json.loads(
        as_json(answers.comparison(Snapshot(a, {}), "", Snapshot(b, {}), "", "return"))
    )
    page = export(compare(a, b).pairs, tmp_path / "pairs.html").read_text("utf-8")
    exported = json.loads(re.search('id="comparison">(.*?)</script>', page)[1])
    by_seed = [sorted(side["pairs"], key=lambda pair: pair["seed"]) for side in (served, exported)]
    assert by_seed[0] == by_seed[1] and [pair["seed"] for pair in by_seed[0]] == seeds
