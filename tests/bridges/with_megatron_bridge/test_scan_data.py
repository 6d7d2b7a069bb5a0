from tests.bridges.drivers import run
from tests.support.api_data import compare_with_imported_modules


def test_scans_data_has_the_names_and_parameters_of_the_imported_modules():
    wrong, compared = run(compare_with_imported_modules, "megatron.bridge")
    assert not wrong, "\n".join(wrong)
    assert compared > 100
