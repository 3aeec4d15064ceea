"""An application that writes prompts for one model in one dialect, and knows their paths."""

import random
import uuid
from datetime import UTC, datetime, timedelta
from itertools import zip_longest

from tests.lint_corpus import wire
from tests.lint_corpus.prose import CODING, prose, question
from tests.lint_corpus.wire import Marked, Turn, assistant, user

MINIMUMS = {"claude-opus-5": 512, "claude-opus-4-6": 4096, "claude-haiku-4-5": 4096}
START = datetime(2026, 3, 2, 10, tzinfo=UTC)


class Client:
    def __init__(self, dialect, model, seed):
        self.dialect, self.model, self.rng = dialect, model, random.Random(seed)
        self.takes_markers = dialect == "messages" or model.startswith("gpt-5.6")
        self.field = "input" if dialect == "responses" else "messages"
        # Responses' `instructions` cannot carry a marker, so a developer message does instead.
        self.system_is_a_turn = dialect == "chat" or (dialect == "responses" and self.takes_markers)

    def text(self, topic, tokens):
        return prose(self.rng, topic, tokens)

    def document(self, topic):
        """A text that is well above the model's minimum by itself."""
        return self.text(topic, int(MINIMUMS.get(self.model, 1024) * self.rng.uniform(1.7, 2.1)))

    def prompt(self, topic):
        return f"{topic.opening}\n\n{self.document(topic)}"

    def question(self, topic):
        return question(self.rng, topic)

    def token(self, length):
        return f"{self.rng.getrandbits(length * 4):0{length}x}"

    def uuid(self):
        return str(uuid.UUID(int=self.rng.getrandbits(128), version=4))

    def kept(self, text):
        """The text, with a marker if the model takes them."""
        return Marked(text) if self.takes_markers else text

    def dialogue(self, topic, requests, reply_tokens=300):
        """The turns of each request of a conversation that grows."""
        histories = [[user(self.question(topic))]]
        while len(histories) < requests:
            reply = assistant(self.text(topic, reply_tokens))
            histories.append([*histories[-1], reply, user(self.question(topic))])
        return histories

    def step(self, topic=CODING, tool="read_file", field="path", tokens=400):
        call_id = ("toolu_" if self.dialect == "messages" else "call_") + self.token(20)
        call = Turn("call", {field: self.rng.choice(topic.places)}, call_id, tool)
        return [call, Turn("result", self.text(topic, tokens), call_id)]

    def loop(self, requests, topic=CODING, **step):
        """The turns of each request of an agent that calls one tool after another."""
        histories = [[user(self.question(topic))]]
        while len(histories) < requests:
            histories.append(histories[-1] + self.step(topic, **step))
        return histories

    def body(self, system, turns, tools=(), ttl=None, **settings):
        """A request with only the markers that `system` and `turns` spell out."""
        body = {"model": self.model} | ({"max_tokens": 4096} if self.dialect == "messages" else {})
        items = [wire.item(self.dialect, turn, ttl) for turn in turns]
        if system and self.system_is_a_turn:
            role = "developer" if self.model.startswith("gpt-5") else "system"
            items.insert(0, wire.item(self.dialect, Turn(role, system)))
        elif system and self.dialect == "messages":
            body["system"] = wire.content(self.dialect, system, ttl)
        elif system:
            body["instructions"] = system if isinstance(system, str) else "\n\n".join(system)
        if tools:
            body["tools"] = [wire.definition(self.dialect, *tool) for tool in tools]
        return body | {self.field: items} | settings

    def ask(self, system, turns, tools=(), **settings):
        """A one-off request, with a marker at the end of its system prompt. A topic for `turns`
        stands for one question on it.
        """
        if not isinstance(turns, list):
            turns = [user(self.question(turns))]
        if self.takes_markers:
            *head, last = [system] if isinstance(system, str) else system
            system = [*head, Marked(last)]
        return self.body(system, turns, tools, **settings)

    def turn(self, system, turns, tools=(), **settings):
        """A request of a conversation, in which Claude's newest block has a marker as well."""
        body = self.ask(system, turns, tools, **settings)
        return self.mark_newest(body, settings.get("ttl")) if self.dialect == "messages" else body

    def mark_newest(self, body, ttl=None):
        last = body[self.field][-1]
        if isinstance(last["content"], str):
            last["content"] = wire.content(self.dialect, [last["content"]])
        last["content"][-1] |= wire.marker(self.dialect, ttl)
        return body

    def talk(self, topic, requests, tools=(), **settings):
        """A whole conversation with nothing wrong in it."""
        system = self.prompt(topic)
        return [self.turn(system, t, tools, **settings) for t in self.dialogue(topic, requests)]

    def turn_path(self, index):
        return f"{self.field}[{index + self.system_is_a_turn}]"

    def system_path(self, block=None):
        """Of the system text that `ask` and `turn` send. Name a block if they were given a list."""
        if self.dialect == "messages":
            return f"system[{block or 0}].text"
        if not self.system_is_a_turn:
            return "instructions"
        listed = self.takes_markers or block is not None
        return f"{self.field}[0].content" + (f"[{block or 0}].text" if listed else "")

    def description_path(self, index):
        return f"tools[{index}]{'.function' if self.dialect == 'chat' else ''}.description"


def moments(count, **step):
    return [START + timedelta(**step) * index for index in range(count)]


def timed(bodies, **step):
    pairs = zip(moments(len(bodies), **step), bodies, strict=True)
    return [{"at": f"{at:%Y-%m-%dT%H:%M:%SZ}", "body": body} for at, body in pairs]


def interleave(*streams):
    return [line for lines in zip_longest(*streams) for line in lines if line]
