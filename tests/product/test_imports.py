"""The order in which the package's modules import each other."""

import graphlib

import grimp


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions count too. ``lint-imports`` checks only whole packages."""
    graph = grimp.build_graph("recordkit", exclude_type_checking_imports=True, cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    order = list(graphlib.TopologicalSorter(imports).static_order())  # It raises for a circle.
    assert order.index("recordkit.store.shard") < order.index("recordkit.reading.episode")
