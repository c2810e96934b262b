"""`walbrook run` and `walbrook produce`."""

from schemas.settings import SIMPLE_SETTINGS, Settings
from walbrook.options import with_settings


@with_settings(*SIMPLE_SETTINGS)
def run(settings: Settings) -> None:
    """Copy the tables into the lake, and keep them equal.

    Without --source, it runs only the connectors that its API is given.

    \b
    walbrook run --source postgresql://me@localhost/shop --lake ./lake --tables 'public.*'
    """
    _supervise(settings, applies=True)


@with_settings(*SIMPLE_SETTINGS)
def produce(settings: Settings) -> None:
    """Run only the producer: PostgreSQL to Kafka."""
    _supervise(settings, applies=False)


def _supervise(settings: Settings, *, applies: bool) -> None:
    from walbrook.worker.supervisor import Supervisor

    if settings.tables or settings.publication:
        assert settings.dsn
    assert not applies or settings.lake_root
    Supervisor(settings, applies=applies).run()
