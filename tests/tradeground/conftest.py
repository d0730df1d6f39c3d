from tests.support.services.server import mock_api

__all__ = ["mock_api"]
