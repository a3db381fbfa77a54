import pytest

from tests.sharding.team import Team


@pytest.fixture(scope="package")
def teams():
    """Maps a number of ranks to a team of them, which stays for the next test."""
    started = {}

    def team_of(size):
        if size not in started or not started[size].is_alive:
            started[size] = Team(size)
        return started[size]

    yield team_of
    for team in started.values():
        team.close()
