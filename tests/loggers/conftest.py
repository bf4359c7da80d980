import pytest

from tests.loggers.backends import Backend


@pytest.fixture(scope="session")
def database(tmp_path_factory):
    """Shared, because MLflow takes seconds to make one."""
    return tmp_path_factory.mktemp("mlflow")


@pytest.fixture(params=["csv", "tensorboard", "wandb", "mlflow", "trackio", "multi", "process"])
def backend(request, tmp_path, database):
    return Backend(request.param, tmp_path, database)
