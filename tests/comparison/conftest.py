from tests.scoring.conftest import encoded_digests, study_directory  # noqa: F401 (fixtures)
