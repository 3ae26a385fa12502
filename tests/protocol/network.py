"""Shards and their handles in one process, where a seed decides all that a network would.

The shards run on an event loop whose clock jumps to its next event. Each handle has a thread, but
that runs only while the loop waits for it, so a seed always gives the same run.
"""

import asyncio
import pickle
import random
import selectors
import threading

from sparsetable._backend.config import Counters, to_settings
from sparsetable._shards.backend import ShardedBackend
from sparsetable._shards.checkpoints import ShardedHistory
from sparsetable._shards.shard import Shard
from sparsetable._shards.transport import DiedError, NoAnswerError, Spec
from sparsetable.embedding import EmbeddingTable

TIMEOUT = 2.0
_LONGEST_RUN = 500 * TIMEOUT


class Killed(BaseException):
    """Ends a handle's thread. Nothing that it sends afterwards goes anywhere."""


class _Clock(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout):
        assert timeout is not None and self.now < _LONGEST_RUN, "the handles wait for ever"
        self.now += timeout
        return []


class Network(asyncio.SelectorEventLoop):
    """`repeats` is the share of messages that come twice, and `stalls` of those that time out."""

    def __init__(self, seed, config, shards, trainers=None, repeats=0.0, stalls=0.0):
        self._clock, self.random = _Clock(), random.Random(seed)
        super().__init__(self._clock)
        self.config, self.repeats, self.stalls = config, repeats, stalls
        names, settings = [f"t/{i}" for i in range(shards)], to_settings(config, Counters())
        self.spec = Spec("id", "t", "", names, None, None, trainers, 1, False, settings)
        self.hosts = [Host(self, shard) for shard in range(shards)]
        self.log = []  # each message, as it arrives

    def time(self):
        return self._clock.now

    def delay(self):
        if self.random.random() < self.stalls:
            return self.random.uniform(0, 3 * TIMEOUT)
        return TIMEOUT / 10 * self.random.random() ** 6  # most are quick, and some are overtaken

    def run_in_executor(self, executor, job):
        async def work():
            await asyncio.sleep(self.delay())
            return job()

        return self.create_task(work())

    def run(self, *programs):
        """Run each `program()` in a handle's thread. Returns their results: None if killed."""
        threads = [Thread(self, program) for program in programs]
        return self.run_until_complete(asyncio.gather(*(each.result for each in threads)))

    def create(self):
        """The table, with the first trainer's handle. Call this and `connect` in a program."""
        with ShardedBackend.starting(Link(self), self.config, 0, TIMEOUT) as backend:
            return EmbeddingTable.from_backend(backend, ShardedHistory())

    def connect(self, trainer):
        backend = ShardedBackend(Link(self), trainer, TIMEOUT, owns=False)
        return EmbeddingTable.from_backend(backend, ShardedHistory())

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for task in (tasks := asyncio.all_tasks(self)):
            task.cancel()
        if tasks:
            self.run_until_complete(asyncio.wait(tasks))
        self.close()


class Thread(threading.Thread):
    def __init__(self, network, program):
        super().__init__(daemon=True)
        self.network, self.program, self.result = network, program, network.create_future()
        self._go, self._stopped = threading.Semaphore(0), threading.Semaphore(0)
        self.start()
        network.call_soon(self._resume)

    def run(self):
        self._go.acquire()
        try:
            self.result.set_result(self.program())
        except Killed:
            self.result.set_result(None)
        except BaseException as error:
            self.result.set_exception(error)
        self._stopped.release()

    def _resume(self, *_):
        self._go.release()
        self._stopped.acquire()

    def wait(self, future, seconds):
        waiting = self.network.create_task(asyncio.wait([future], timeout=seconds))
        waiting.add_done_callback(lambda task: task.cancelled() or self._resume())
        self._stopped.release()
        self._go.acquire()


def pause(seconds):
    """In a program."""
    thread = threading.current_thread()
    thread.wait(thread.network.create_future(), seconds)


class Host:
    """One life of a shard."""

    def __init__(self, network, number):
        spec = network.spec
        self.shard = Shard(spec.id, spec.table_names[number], spec.trainers)
        self.network, self.number, self.is_dead, self._calls = network, number, False, []

    def die(self):
        self.is_dead = True
        for task in self._calls:
            task.cancel()

    def call(self, data):
        """A future of the first answer to come back, as a pickle; or of None, if this dies."""
        network, answer = self.network, self.network.create_future()

        def reply(task):
            result = None if task.cancelled() else task.result()
            network.call_later(network.delay(), lambda: answer.done() or answer.set_result(result))

        for _ in range(1 + (network.random.random() < network.repeats)):
            self._calls.append(task := network.create_task(self._serve(data, network.delay())))
            task.add_done_callback(reply)
        return answer

    async def _serve(self, data, delay):
        await asyncio.sleep(delay)
        if self.is_dead:
            return None
        message = pickle.loads(data)
        self.network.log.append((self.network.time(), self.number, message[1]))
        try:
            return pickle.dumps((await self.shard.dispatch(*message), None))
        except Exception as error:
            return pickle.dumps((None, error))


class Link:
    """A `Transport`. Its handle is killed in place of sending message number `sends_left`."""

    closed, sends_left, doomed_replacements = False, float("inf"), 0

    def __init__(self, network):
        self.network, self.spec, self.hosts = network, network.spec, list(network.hosts)
        self.now = network.time

    def why_unusable(self):
        return None

    def send(self, shard, message):
        self.sends_left -= 1
        if self.sends_left < 0:
            raise Killed
        return self.hosts[shard].call(pickle.dumps(message))

    def answer(self, call, seconds):
        if not call.done():
            threading.current_thread().wait(call, seconds)
        if not call.done():
            raise NoAnswerError
        if call.result() is None:
            raise DiedError
        result, error = pickle.loads(call.result())
        if error is not None:
            raise error
        return result

    def replaced(self, shard):
        known, self.hosts[shard] = self.hosts[shard], self.network.hosts[shard]
        return known is not self.hosts[shard]

    def replace(self, shard):
        self.network.hosts[shard].die()
        self.hosts[shard] = self.network.hosts[shard] = Host(self.network, shard)
        if self.doomed_replacements:  # it went to a host that is lost too
            self.doomed_replacements -= 1
            self.hosts[shard].die()

    def publish(self):
        pass

    def stop(self):
        for host in self.network.hosts:
            host.die()
