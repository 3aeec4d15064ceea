"""The engine's process: commands on standard input, reports on standard output."""

import os
import sys
import threading
import traceback
from queue import SimpleQueue

from local_engine import protocol
from local_engine.chat import ConversationError
from local_engine.checkpoint import CheckpointError
from local_engine.decoder import Decoder
from local_engine.protocol import Cancel, Encode, Failed, Generate
from local_engine.scheduler import Scheduler


class Engine:
    def __init__(self) -> None:
        # Reports keep the real pipe. Whatever a library prints goes to standard error.
        self._pipe = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        self._pipe_lock = threading.Lock()
        self._commands: SimpleQueue[bytes] = SimpleQueue()
        self._scheduler = Scheduler()

    def run(self, source: str) -> None:
        threading.Thread(target=self._listen, daemon=True).start()
        try:
            decoder = Decoder(source)
        except CheckpointError as error:
            self._report(protocol.LoadFailed(str(error)))
            return
        threading.Thread(target=self._obey, args=[decoder], daemon=True).start()
        self._report(protocol.Ready(decoder.context_window))
        while True:
            for news in self._scheduler.run_round():
                self._report(news)

    def _listen(self) -> None:
        """End with the parent, however it dies and even in the middle of a download."""
        with open(sys.stdin.fileno(), "rb", closefd=False) as commands:
            for line in commands:
                if line.endswith(b"\n"):
                    self._commands.put(line)
        os._exit(0)

    def _obey(self, decoder: Decoder) -> None:
        while True:
            match protocol.decode_command(self._commands.get()):
                case Encode() as command:
                    self._report(_encode(decoder, command))
                case Generate(id=job_id) if self._scheduler.full:
                    self._report(Failed(job_id, "busy", "the queue is full"))
                case Generate() as job:
                    self._report(protocol.Accepted(job.id))
                    self._scheduler.add(job.id, decoder.generate(job))
                case Cancel(id=job_id):
                    self._scheduler.remove(job_id)

    def _report(self, report: protocol.Report) -> None:
        with self._pipe_lock:
            try:
                self._pipe.write(protocol.to_line(report))
                self._pipe.flush()
            except BrokenPipeError:
                os._exit(0)


def _encode(decoder: Decoder, command: Encode) -> protocol.Progress:
    try:
        prompt = decoder.chat.encode(command.turns, command.prefill)
    except ConversationError as error:
        return Failed(command.id, "invalid", str(error))
    fits = len(prompt) <= decoder.context_window
    return protocol.Encoded(command.id, prompt if fits else [], len(prompt))


def _crash(failure: threading.ExceptHookArgs) -> None:
    """A dead thread would leave calls waiting for ever; a dead process fails them."""
    traceback.print_tb(failure.exc_traceback)
    os._exit(1)


if __name__ == "__main__":
    os.nice(5)  # When cores are short, the proxy comes first.
    threading.excepthook = _crash
    Engine().run(sys.argv[1])
