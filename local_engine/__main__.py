"""The engine's process: commands on standard input, reports on standard output."""

import os
import sys
import threading
import traceback
from collections.abc import Iterable
from queue import SimpleQueue

import msgspec

from local_engine import protocol
from local_engine.batcher import Batcher
from local_engine.checkpoint import CheckpointError
from local_engine.decoder import Decoder
from local_engine.protocol import Cancel, Encode, Failed, Generate, Options, Unservable


class Engine:
    """One thread listens, one turns conversations into prompts, and the main one runs the model."""

    def __init__(self) -> None:
        # Reports keep the real pipe. Whatever a library prints goes to standard error.
        self._pipe = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        self._pipe_lock = threading.Lock()
        self._to_encode: SimpleQueue[Encode] = SimpleQueue()
        self._to_run: SimpleQueue[Generate | Cancel] = SimpleQueue()

    def run(self, source: str, options: Options) -> None:
        threading.Thread(target=self._listen, daemon=True).start()
        try:
            decoder = Decoder(source, options)
        except CheckpointError as error:
            self._report([protocol.LoadFailed(str(error))])
            return
        threading.Thread(target=self._encode, args=[decoder], daemon=True).start()
        batcher = Batcher(decoder)
        self._report([decoder.ready()])
        load = None
        while True:
            if load != (load := batcher.load):
                self._report([load])
            match self._to_run.get() if batcher.is_idle or not self._to_run.empty() else None:
                case Generate() as job:
                    self._report(batcher.add(job))
                case Cancel(id=job_id):
                    batcher.cancel(job_id)
                case None:
                    self._report(batcher.step())

    def _listen(self) -> None:
        """Reads commands, and exits when the parent does, even in the middle of a download."""
        with open(sys.stdin.fileno(), "rb", closefd=False) as lines:
            for line in lines:
                if line.endswith(b"\n"):
                    command = protocol.decode_command(line)
                    if isinstance(command, Encode):
                        self._to_encode.put(command)
                    else:
                        self._to_run.put(command)
        os._exit(0)

    def _encode(self, decoder: Decoder) -> None:
        while command := self._to_encode.get():
            try:
                self._report([decoder.encode(command)])
            except Unservable as error:
                self._report([Failed(command.id, error.kind, str(error))])
            except Exception as error:  # One call's fault spares the rest.
                self._report([Failed(command.id, "fault", type(error).__name__)])

    def _report(self, reports: Iterable[protocol.EngineEvent]) -> None:
        lines = b"".join(map(protocol.to_line, reports))
        with self._pipe_lock:
            try:
                self._pipe.write(lines)
                self._pipe.flush()
            except BrokenPipeError:
                os._exit(0)


def _crash(failure: threading.ExceptHookArgs) -> None:
    """Exits when a thread dies. A dead thread would hang calls, and a dead process fails them."""
    traceback.print_tb(failure.exc_traceback)
    os._exit(1)


if __name__ == "__main__":
    os.nice(5)  # When cores are short, the proxy comes first.
    threading.excepthook = _crash
    Engine().run(sys.argv[1], msgspec.json.decode("".join(sys.argv[2:]) or "{}", type=Options))
