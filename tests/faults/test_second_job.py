"""On S3 nothing keeps a second apply job out, and one of two has always read less of the control topic."""

from dataclasses import replace

from confluent_kafka import Producer
from deltalake import DeltaTable

from producer.topics import COMPACTED_CONFIG, Topics
from schemas.control import Ack
from schemas.control_state import ControlState, dump_record
from schemas.kafka import Cluster, client_config
from schemas.names import control_topic
from spark_apply.acks import AckSender
from tests.support.pipeline import WALBROOK, eventually
from tests.support.topics import messages_in


def records_of(kafka, name):
    return [(each.key().decode(), each.value()) for each in messages_in(kafka, control_topic(name))]


def states(records):
    state = ControlState()
    for record in records:
        state.fold(*record)
        yield state.frozen()


class Replay:
    """A control topic that has the records of another as late as the test likes."""

    def __init__(self, kafka, name):
        self.kafka, self.name = kafka, name
        Topics(Cluster(kafka)).ensure([control_topic(name)], 1, COMPACTED_CONFIG)
        self.producer = Producer(client_config(Cluster(kafka)))

    def send(self, records):
        for key, value in records:
            self.producer.produce(control_topic(self.name), value, key.encode())
        assert not self.producer.flush(60)

    def states(self):
        return list(states(records_of(self.kafka, self.name)))

    def requests_for_copies(self):
        return {ack.broken_because for state in self.states() for ack in state.acks.values()} - {None}


def test_a_job_that_lags_waits_for_what_the_lake_has_and_outlasts_the_others_acks(services, database, new_pipeline):
    database.run("create table changed (id int primary key); create table copied (id int primary key)")
    pipeline = new_pipeline("public.*").start()
    pipeline.wait()
    database.run("insert into changed values (1); insert into copied values (1)")
    pipeline.wait()
    pipeline.change_tables("resync", "public.copied")
    paths = [table["path"] for table in pipeline.assert_equal("public").values()]
    pipeline.stop()
    versions = [DeltaTable(path).version() for path in paths]

    cuts = [each for each in records_of(services.kafka, pipeline.name) if not each[0].startswith(("ack", "batch"))]
    early = next(
        count
        for count, state in enumerate(states(cuts), 1)
        if [position.held for position in state.positions.values()] == [False, False]
    )
    replay = Replay(services.kafka, f"{pipeline.name}_late")
    replay.send(cuts[:early])
    pipeline.spawn([WALBROOK, "apply", *pipeline.flags, "--name", replay.name])

    def has_looked_at_both():
        assert not replay.requests_for_copies()
        assert [DeltaTable(path).version() for path in paths] == versions
        return pipeline.log.read_text().count("is ahead of what this job has read") == 2

    def caught_up():
        state = replay.states()[-1]
        return state.batch and state.batch.cut == state.cut.number and not state.batch.behind and state

    eventually(has_looked_at_both)
    replay.send(cuts[early:])
    final = eventually(caught_up)
    assert has_looked_at_both() and sorted(ack.version for ack in final.acks.values()) == sorted(versions)

    # The last words of a job that lagged, and was then stopped.
    replay.send((f"ack/{key}", dump_record(replace(ack, cut=1, version=0))) for key, ack in final.acks.items())
    replay.send([("batch", dump_record(replace(final.batch, cut=1)))])
    eventually(lambda: (state := caught_up()) and state.acks == final.acks)


def test_of_two_jobs_only_the_one_that_is_further_repeats_its_ack(services, database):
    replay = Replay(services.kafka, database.name)
    behind, ahead = Ack("t", 1, cut=5, version=2), Ack("t", 1, cut=6, version=3)
    jobs = [(AckSender(Cluster(services.kafka), control_topic(replay.name)), ack) for ack in (ahead, behind)]
    read = 0

    def has_settled():
        nonlocal read
        for job, ack in jobs:
            job.send("ack/1", ack)
            job._producer.flush(60)
        unread = records_of(services.kafka, replay.name)[read:]
        read += len(unread)
        for record in unread:
            for job, _ in jobs:
                job.note_read(*record)
        return not unread

    assert [has_settled() for _ in range(3)] == [False, False, True]
    assert [state.acks[1] for state in replay.states()] == [ahead, behind, ahead]
