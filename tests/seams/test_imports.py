from graphlib import TopologicalSorter

import grimp


def test_no_module_imports_itself_in_a_circle_even_inside_a_function():
    graph = grimp.build_graph("silofit", "silofit_server", "silofit_client", "silofit_common", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) - {module} for module in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) == len(imports) > 100  # a circle raises CycleError
