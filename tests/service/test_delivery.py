"""Delivery alone, on real topics: alerts are written as an Engine writes them, and receivers are real servers."""

import asyncio
import json
import socket
import threading
import time
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace

import msgspec
import pytest
import standardwebhooks
import uvloop

from deployment import eventually
from helpers import ALERT, WARD_TOML
from offbeat.base.durations import DAY, SECOND
from offbeat.base.episodes import Episode
from offbeat.base.errors import StateError
from offbeat.metrics import Metrics
from offbeat.service import alerts
from offbeat.service.context import Context, wall_clock
from offbeat.service.erasures import Erased, Receipt
from offbeat.service.outputs import alertmanager, ledger, ledger_store, webhooks
from offbeat.service.outputs.delivery import Delivery
from offbeat.service.storage import open_log
from offbeat.service.topics import ensure_topics
from offbeat_connectors.errors import ConnectorError, Outage
from offbeat_connectors.log import chunks
from offbeat_connectors.log.interface import Outgoing, Partition
from offbeat_connectors.log.kafka_errors import translated
from offbeat_connectors.webhook import signing_key
from others import Alertmanager, web_server

PATIENCE = 60  # seconds


def opened(entity, rule="low", **fields):
    about = {"rule": rule, "notice": "opened", "value": 51.5, "offset": -1, "severity": "critical"} | fields
    return Episode("forecast", "MAP", entity, wall_clock(), None, "MAP is 51.5, below 65.", **about)


def then(last, notice, **fields):
    end = wall_clock() if notice == "ended" else None
    return replace(last, notice=notice, sequence=last.sequence + 1, end=end, update=end is None, **fields)


def ended(last, reason="recovered"):
    return then(last, "ended", reason=reason)


def rules(**hooks):
    tables = (ALERT.replace("low", name, 1) + (f'webhook = "{url}"\n' if url else "") for name, url in hooks.items())
    return WARD_TOML + "".join(tables)


def until(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)


class Pager:
    """A receiver. `status` gives its answer to each alert."""

    def __init__(self):
        self.status = lambda alert: 204
        self.tried = []
        self.taken = []

    def __call__(self, request):
        alert = json.loads(request.body) | {"path": request.path, "identity": request.headers["webhook-id"]}
        status = self.status(alert)
        self.tried.append(alert)
        if status == 204:
            self.taken.append(alert)
        return status, b""

    def notices(self, entity, path="/"):
        return [one["notice"] or one["state"] for one in self.taken if (one["entity"], one["path"]) == (entity, path)]

    def wait_for(self, count):
        until(lambda: len(self.taken) >= count, f"{count} messages")


@pytest.fixture
def pager():
    with web_server(receiver := Pager()) as receiver.url:
        yield receiver


class Leader:
    """Delivery, as the leading worker runs it."""

    async def serve(self, settings, started):
        async with open_log(settings) as cluster:
            partitions = await ensure_topics(cluster, settings)
            self.context = Context(settings, settings.topics, cluster, Metrics(settings), partitions)
            self.context.erased = await Erased.read(cluster, settings)
            self.delivery = Delivery(self.context)
            await self.delivery.prepare()
            self.loop = asyncio.get_running_loop()
            self.task = asyncio.create_task(self.delivery.run())
            started.set_result(None)
            await asyncio.wait([self.task])

    def call(self, work):
        return asyncio.run_coroutine_threadsafe(work, self.loop).result(PATIENCE)

    def publish(self, *episodes):
        self.call(self.context.cluster.send(alerts.outgoing(self.context, episodes)))

    def erase(self, *names):
        return self.call(self.delivery.erase(lambda episode, _: episode.entity in names))[1]

    def settle(self):
        """Waits until all that has been published is in the ledger, and that is stored."""
        self.erase()

    def wait_until_idle(self):
        self.settle()
        until(lambda: not any(box.waiting for box in self.delivery.ledger.outboxes.values()), "empty outboxes")

    def metric(self, name):
        return self.context.metrics.registry.get_sample_value(f"offbeat_webhook_{name}", {"rule": "low"})


@contextmanager
def leading(deployment):
    leader = Leader()
    started = Future()
    thread = threading.Thread(target=asyncio.run, args=[leader.serve(deployment.settings, started)])
    thread.start()
    started.result(PATIENCE)
    try:
        yield leader
    finally:
        if not leader.task.done():
            leader.loop.call_soon_threadsafe(leader.task.cancel)
        thread.join()
        if not leader.task.cancelled():
            leader.task.result()


def test_the_past_pages_no_one_and_repeats_are_dropped(alone, pager):
    alone.configure(rules(low=pager.url))
    past = [opened(f"stay-{number}", historic=True) for number in range(200)]
    worse = then(first := opened("a"), "worse")
    with leading(alone) as leader:
        leader.publish(*past, *map(ended, past), ended(opened("unheard")))
        leader.publish(first, first, worse, first, worse, ended(worse), first, then(worse, "reminder"), ended(worse))
        leader.wait_until_idle()
    with leading(alone) as leader:
        leader.publish(first, ended(worse))
        leader.wait_until_idle()
    assert [(one["identity"], one["notice"]) for one in pager.tried] == [
        (f"{first.id}-0", "opened"),
        (f"{first.id}-1", "worse"),
        (f"{first.id}-2", "ended"),
    ]


@pytest.mark.parametrize("journal", ["alone", "deployment"])
def test_what_is_open_or_undelivered_outlasts_its_topic_and_its_leader(journal, request, pager):
    running = request.getfixturevalue(journal)
    running.configure(rules(low=pager.url))
    topic = Partition(running.kafka.alerts_topic, 0)
    told, lasting, waiting = opened("told"), opened("lasting"), opened("waiting")
    with leading(running) as leader:
        leader.publish(told, lasting)
        leader.wait_until_idle()
        pager.status = lambda alert: 503
        leader.publish(ended(told), waiting, ended(waiting))
        leader.settle()
        leader.call(leader.context.cluster.trim(topic, 5))
    assert not running.read(topic.topic)
    pager.status = lambda alert: 204
    with leading(running) as leader:
        leader.publish(ended(lasting))
        leader.wait_until_idle()
    assert [pager.notices(name) for name in ("told", "lasting", "waiting")] == [["opened", "ended"]] * 3
    assert len(running.read(running.kafka.own("deliveries"))) == 1


def test_the_embedded_journal_keeps_an_alert_past_its_retention_until_delivery_has_it(alone, pager):
    alone.configure(rules(low=pager.url) + '[audit]\nkeep = "1ms"\n')
    with leading(alone) as leader:
        leader.settle()
    message = Outgoing(alone.kafka.alerts_topic, msgspec.json.encode(opened("a").message()))
    alone.on_cluster(lambda log: log.send([message]))
    time.sleep(0.01)
    alone.on_cluster(lambda log: log.call(log.database.expire))
    with leading(alone) as leader:
        leader.wait_until_idle()
    assert pager.notices("a") == ["opened"]
    alone.on_cluster(lambda log: log.call(log.database.expire))
    assert not alone.read(alone.kafka.alerts_topic)


def test_an_alert_of_a_journal_that_has_been_made_anew_is_ended(alone, pager):
    alone.configure(rules(low=pager.url))
    with leading(alone) as leader:
        leader.call(leader.context.cluster.send([Outgoing(alone.kafka.own("journal"), b"the only batch")]))
        leader.publish(opened("remembered", offset=0), opened("forgotten", offset=1))
        leader.wait_until_idle()
    with leading(alone) as leader:
        leader.wait_until_idle()
    assert [pager.notices(name) for name in ("remembered", "forgotten")] == [["opened"], ["opened", "ended"]]


def test_webhooks_follow_the_rules_as_they_are_read_again(alone, pager):
    alone.configure(rules(low=pager.url, quiet=None, moved=f"{pager.url}/old"))
    low, quiet, moved, over = opened("a"), opened("b", "quiet"), opened("c", "moved"), opened("d", "quiet")
    with leading(alone) as leader:
        leader.publish(low, quiet, moved, over, ended(over))
        leader.wait_until_idle()
        alone.configure(rules(renamed=pager.url, quiet=f"{pager.url}/new", moved=f"{pager.url}/new"))
        leader.context.settings = alone.settings
        leader.publish(ended(low, "rule_changed"), opened("a", "renamed"), ended(moved))
        leader.wait_until_idle()
    assert [(one["rule"], one["reason"]) for one in pager.taken if one["entity"] == "a"] == [
        ("low", None),
        ("low", "rule_changed"),
        ("renamed", None),
    ]
    assert [pager.notices(name, "/new") for name in "bcd"] == [["opened"], ["opened", "ended"], []]
    assert pager.notices("c", "/old") == ["opened"]


def test_a_rule_that_is_renamed_over_a_restart_still_delivers_what_it_had_published(alone, pager):
    alone.configure(rules(low=pager.url))
    with leading(alone) as leader:
        leader.publish(told := opened("told"))
        leader.wait_until_idle()
    unread = opened("unread")
    message = Outgoing(alone.kafka.alerts_topic, msgspec.json.encode(unread.message()))
    alone.on_cluster(lambda log: log.send([message]))
    alone.configure(rules(renamed=pager.url))
    with leading(alone) as leader:
        leader.publish(ended(told, "rule_changed"), ended(unread, "rule_changed"))
        leader.wait_until_idle()
    assert pager.notices("told") == pager.notices("unread") == ["opened", "ended"]


def test_an_erasure_while_the_webhook_is_down_leaves_only_bare_ends_and_they_survive_a_restart(alone, pager):
    alone.configure(rules(low=pager.url))
    told, untold = opened("told", label="Ada Quill"), opened("untold")
    with leading(alone) as leader:
        leader.publish(told)
        leader.wait_until_idle()
        pager.status = lambda alert: 503
        leader.publish(worse := then(told, "worse"), opened("other"))
        until(lambda: len(pager.tried) > 5, "the pause to have grown")
        leader.publish(untold, ended(worse, "erased"), ended(untold, "erased"))
        owed = leader.erase("told", "untold")
        was_tried = any(one["entity"] == "untold" for one in pager.tried)
        assert owed == {"told", *["untold"] * was_tried}
        held = msgspec.json.encode(leader.delivery.ledger.outboxes)
        assert (b"Quill" in held, held.count(b'"value":51.5')) == (False, 1)
        leader.call(leader.context.cluster.remove(alone.kafka.alerts_topic, lambda record: True))
    assert b"told" not in b"".join(one.value for one in alone.read(alone.kafka.own("deliveries")))
    pager.status = lambda alert: 204
    with leading(alone) as leader:
        leader.wait_until_idle()
        assert b"told" not in msgspec.json.encode(leader.delivery.ledger)
    assert [pager.notices(name) for name in ("told", "other")] == [["opened", "ended"], ["opened"]]
    assert pager.notices("untold") == ["ended"] * was_tried
    (end,) = (one for one in pager.taken if one["id"] == told.id and one["end"])
    assert (end["reason"], end["value"], end["label"]) == ("erased", None, None)


def test_an_erased_alert_that_was_never_sent_has_no_end():
    book = ledger.Ledger()
    book.route({"low": "pager"}, mqtt=False)
    for episode in (first := opened("a"), ended(first, "erased")):
        book.take(episode, 0, "", ["pager"])
    book.erase(lambda episode, _: episode.entity == "a")
    assert book.outboxes["pager"] == ledger.Outbox()


@pytest.mark.parametrize("journal", ["alone", "deployment"])
def test_an_upgrade_goes_on_from_each_rules_consumer_group(journal, request, pager):
    running = request.getfixturevalue(journal)
    running.configure(rules(low=pager.url, behind=pager.url, added=f"{pager.url}/new"))
    a, b, c, d, e = (
        opened(name, rule, notice=None, offset=None)
        for name, rule in zip("abcde", ("low", "behind", "low", "added", "added"), strict=True)
    )
    published = [a, b, d, e, replace(e, end=e.start), c, replace(c, bed="7", update=True), replace(c, end=c.start)]
    topic = Partition(running.kafka.alerts_topic, 0)

    async def as_the_last_release_left_it(cluster):
        await ensure_topics(cluster, running.settings)
        await cluster.send(Outgoing(topic.topic, msgspec.json.encode(one.message())) for one in published)
        for rule, offset in (("low", 6), ("behind", 1)):
            async with cluster.consumer(running.kafka.own(f"webhook.{rule}")) as reader:
                reader.assign([topic])
                await reader.commit({topic: offset})

    running.on_cluster(as_the_last_release_left_it)
    with leading(running) as leader:
        leader.publish(replace(ended(a), historic=True))
        leader.wait_until_idle()
    assert [pager.notices(name) for name in "abc"] == [["ended"], ["open"], ["open", "ended"]]
    assert [one["identity"] for one in pager.taken if one["entity"] == "c"] == [f"{c.id}-0-6", f"{c.id}-0-7"]
    assert [pager.notices(name, "/new") for name in "de"] == [["open"], []]


def test_a_leader_that_has_been_overtaken_does_not_store_its_older_ledger(alone):
    alone.configure(WARD_TOML)

    async def two_leaders(cluster):
        await ensure_topics(cluster, alone.settings)
        context = Context(alone.settings, alone.kafka, cluster, Metrics(alone.settings), 1, erased=Erased([b"key"]))
        async with cluster.consumer() as asker:
            stalled, present = (ledger_store.LedgerStore(context, asker) for _ in range(2))
            await present.save(ledger.Ledger(places={0: 9}))
            with pytest.raises(ledger_store.Overtaken):
                await stalled.save(ledger.Ledger(places={0: 2}))
            assert (await stalled.load()).places == {0: 9}
            await cluster.send(Outgoing(alone.kafka.own("deliveries"), part) for part in chunks.split(b"\x63"))
            with pytest.raises(StateError, match="upgrade Offbeat"):
                await stalled.load()

    alone.on_cluster(two_leaders)


def test_a_request_on_a_connection_that_kafka_has_just_dropped_is_an_outage_and_no_crash():
    async def ask():
        ours, brokers = socket.socketpair()
        with brokers:
            _, writer = await asyncio.open_connection(sock=ours)
            writer.close()
            await writer.wait_closed()
        with pytest.raises(Outage), translated("describe a topic"):
            writer.write(b"request")
        with pytest.raises(RuntimeError, match="a bug"), translated("describe a topic"):
            raise RuntimeError("a bug")

    uvloop.run(ask())


def test_a_second_of_400s_loses_nothing(alone, pager):
    alone.configure(rules(low=pager.url))
    with leading(alone) as leader:
        pager.status = lambda alert: 400 if len(pager.tried) < 3 else 204  # after pauses of 1.75 s
        leader.publish(first := opened("a"), ended(first))
        leader.wait_until_idle()
        assert leader.metric("refused_total") == 0
    assert pager.notices("a") == ["opened", "ended"]


def test_an_alert_that_is_refused_for_ever_blocks_no_other_entity_nor_its_own_next(alone, pager, monkeypatch):
    alone.configure(rules(low=pager.url))
    refused = [opened(str(status)) for status in (410, 308, 400, 500)]
    pager.status = lambda alert: int(alert["entity"]) if alert["entity"].isdigit() and not alert["sequence"] else 204
    monkeypatch.setattr(webhooks, "GIVE_WAY_SECONDS", 1000)
    with leading(alone) as leader:
        leader.publish(*refused, *(then(one, "worse") for one in refused), good := opened("good"), ended(good))
        pager.wait_for(2)
        assert [(one["entity"], one["notice"]) for one in pager.taken] == [("good", "opened"), ("good", "ended")]
        monkeypatch.setattr(webhooks, "GIVE_WAY_SECONDS", 0)
        until(lambda: leader.metric("refused_total") == 3, "the refused to give way")
        assert [pager.notices(one.entity) for one in refused] == [["worse"], ["worse"], ["worse"], []]
        until(lambda: leader.metric("delay_seconds") > 0, "the one that still waits to show")


@pytest.mark.parametrize("status", [503, 404])
def test_a_dead_receiver_is_not_asked_once_for_each_waiting_alert(alone, pager, status):
    alone.configure(rules(low=pager.url))
    pager.status = lambda alert: status
    with leading(alone) as leader:
        began = time.monotonic()
        leader.publish(*(opened(f"stay-{number}") for number in range(100)))
        until(lambda: len(pager.tried) >= 5, "a few attempts")
        assert len(pager.tried) <= 2 + 2 * (time.monotonic() - began) / webhooks.FIRST_PAUSE_SECONDS
        pager.status = lambda alert: 204
        leader.wait_until_idle()
    assert len({one["entity"] for one in pager.taken}) == len(pager.taken) == 100


def test_an_outbox_is_bounded_and_keeps_each_open_alerts_newest_message(monkeypatch):
    monkeypatch.setattr(ledger, "MAX_WAITING", 3)
    book = ledger.Ledger()
    book.route({"low": "pager"}, mqtt=False)
    a, b, c = map(opened, "abc")
    for published, episode in enumerate((a, then(a, "worse"), b, ended(b), c, ended(c))):
        book.take(episode, published, "", ["pager"])

    def waiting():
        return [(one.entity, one.episode.notice) for one in book.outboxes["pager"].messages()]

    assert book.shed(0) == {("pager", "low"): 3}
    assert waiting() == [("a", "worse"), ("b", "ended"), ("c", "ended")]
    book.shed(8 * DAY)
    assert waiting() == [("a", "worse")]


@contextmanager
def managed(deployment, folder, program):
    """Gives a real Alertmanager that is a rule's webhook, and the notifications that it sends on."""
    notified = []
    with (
        web_server(lambda request: notified.append(json.loads(request.body)) or (200, b"")) as url,
        Alertmanager(folder, program, notifies=url) as manager,
    ):
        deployment.configure(rules(low=manager.url))
        yield manager, notified


def test_alertmanager_notifies_of_each_escalation_and_says_why_an_alert_ended(alone, tmp_path, program):
    with managed(alone, tmp_path, program) as (manager, notified), leading(alone) as leader:
        last = None
        for count, notice in enumerate(("opened", "crossed", "worse", "reminder", "reminder"), 1):
            last = then(last, notice, value=50 - count) if last else opened("a", value=49)
            leader.publish(last)
            until(lambda count=count: len(notified) >= count, notice)
            (firing,) = (one for one in notified[-1]["alerts"] if one["status"] == "firing")
            assert (firing["labels"]["notice"], float(firing["annotations"]["value"])) == (notice, 50 - count)
        leader.publish(last := then(last, "acknowledged", acknowledged_by="Ngozi", silenced_until=wall_clock() + DAY))
        leader.wait_until_idle()
        (standing,) = manager.alerts()
        assert (standing["labels"], standing["annotations"]["acknowledged_by"]) == (firing["labels"], "Ngozi")
        leader.publish(ended(last, "silent"))
        until(lambda: notified[-1]["status"] == "resolved", "the end")
    assert [one["status"] for one in notified] == ["firing"] * 5 + ["resolved"]
    (end,) = notified[-1]["alerts"]
    assert end["annotations"]["reason"] == "silent"
    assert end["annotations"]["summary"].startswith("a: Ended (silent).")


@pytest.mark.parametrize("ahead", [20_000, 30 * SECOND])
def test_an_alert_ends_at_once_in_an_alertmanager_whose_clock_is_behind(alone, tmp_path, program, monkeypatch, ahead):
    monkeypatch.setattr(webhooks, "wall_clock", lambda: wall_clock() + ahead)
    with managed(alone, tmp_path, program) as (manager, _), leading(alone) as leader:
        leader.publish(first := opened("a"))
        leader.wait_until_idle()
        assert len(manager.alerts()) == 1
        leader.publish(ended(first))
        leader.wait_until_idle()
        assert manager.alerts() == []


def test_alertmanager_is_sent_ends_again_and_after_a_restart_what_is_open(alone, tmp_path, program, monkeypatch):
    monkeypatch.setattr(alertmanager, "REFRESH_SECONDS", 0.1)
    monkeypatch.setattr(alertmanager, "BACKDATED", -SECOND // 2)  # as if its clock were over a minute behind
    with managed(alone, tmp_path, program) as (manager, _), leading(alone) as leader:
        leader.publish(first := opened("a"), opened("lasting"), ended(first))
        leader.wait_until_idle()
        until(lambda: len(manager.alerts()) == 1, "the end to be repeated")
        (before,) = manager.alerts()
        leader.call(leader.context.cluster.trim(Partition(alone.kafka.alerts_topic, 0), 3))
    with manager, leading(alone):
        (after,) = eventually(manager.alerts, "the open alert", PATIENCE)
    assert (after["labels"], after["annotations"]) == (before["labels"], before["annotations"])
    assert after["labels"]["entity"] == "lasting"


def test_a_receipt_hides_only_what_came_before_its_cut_and_an_older_one_goes_by_time():
    erased = Erased([b"key"])
    stored = {"finished": "2026-03-01T00:00:00Z", "found": True, "names": 1, "erased": [], "out_of_reach": []}
    for name, more in (("old", {}), ("new", {"cuts": {erased.fingerprint("new"): 40}})):
        erased.add(msgspec.convert(stored | more | {"id": name, "fingerprints": [erased.fingerprint(name)]}, Receipt))
    finished = 1000 * erased.receipts["new"].finished.timestamp()
    hidden = [erased.hides_episode(opened("new", offset=offset), finished - 1) for offset in (39, 40, 41, None)]
    assert hidden == [True, True, False, True]
    assert erased.hides_episode(ended(opened("new", offset=45), "erased"), finished - 1)
    assert not erased.hides("new", finished + 3_600_000, 3)  # of a journal that was made anew
    assert [erased.hides("old", finished + later, 41) for later in (-1, 1)] == [True, False]


def test_a_secret_is_refused_unless_the_standard_library_reads_the_same_key():
    secret = "whsec_b2ZmYmVhdCB0ZXN0IGtleSBvbmx5ISEh"
    assert signing_key(secret, "secret") == standardwebhooks.Webhook(secret)._whsecret
    for unfit in ("correct horse", secret.removeprefix("whsec_"), "whsec_", "whsec_a", "whsec_é"):
        with pytest.raises(ConnectorError, match="webhook_secret must be whsec_"):
            signing_key(unfit, "alerts.low.webhook_secret")
