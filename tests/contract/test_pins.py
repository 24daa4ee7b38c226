from tests.commands import ROOT
from workload.bootstrap import packages


def test_shipped_code_installs_the_versions_that_the_tests_ran_with():
    tested = {line for path in (ROOT / "requirements").glob("*.txt") for line in path.read_text().splitlines()}
    shipped = packages.read_pins(packages.all_groups())
    assert shipped and {str(pin) for pin in shipped} <= tested
    assert "torch" not in {pin.name for pin in shipped}


def test_an_images_own_package_is_kept_only_where_it_is_known_to_do():
    exact, lenient = packages.Pin("a", "2.4.6", None), packages.Pin("a", "2.4.6", "1.26")
    assert [exact.is_met_by(version) for version in (None, "2.4.6", "2.5.0")] == [False, True, False]
    assert [lenient.is_met_by(version) for version in (None, "1.9.0", "1.26.4", "2.0rc1")] == [False, False, True, True]
