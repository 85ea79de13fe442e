from tests.studies.conftest import jobs, small_models

__all__ = ["jobs", "small_models"]
