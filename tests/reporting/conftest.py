from tests.studies.conftest import no_report, out  # noqa: F401
