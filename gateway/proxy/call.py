"""One call as it came in: who makes it, what for, and what it asks."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import TypeVar

import msgspec
from aiohttp import web

from gateway.access.keys import Key
from gateway.budgets.scope import Attribution, attribution_in
from gateway.catalog.counting import BYTES_PER_TOKEN, guess
from gateway.catalog.prompt import Prompt
from gateway.config.loader import Target
from gateway.cpu import QUICK_BYTES, unless_quick
from gateway.dialects.base import Request
from gateway.dialects.prompts import has_images
from gateway.errors import CallError, invalid_request
from gateway.ledger.owners import Stored
from gateway.ledger.row import Row, Status
from gateway.providers.base import RequestMetadata
from gateway.proxy.trail import Lever, Trail
from gateway.text import MAX_LABEL_CHARS, TAG_NAME, as_label, is_label
from policies.facts import EFFORTS, Facts, Traits
from policies.rules import Decision

_T = TypeVar("_T")

MAX_TAGS = 16
FEATURE_TAG = "tallygate.feature"
_MAX_COUNT = 10**9
_AGENT_SESSIONS = ("x-claude-code-session-id", "session-id", "session_id")  # The last two: Codex.


@dataclass
class Call:
    metadata: RequestMetadata
    key: Key
    request: Request
    user: str
    feature: str
    run: str
    tags: dict[str, str]
    traits: Traits = field(init=False)
    decision: Decision = field(default_factory=Decision)
    trail: Trail = field(default_factory=Trail)
    lever: Lever | None = None
    detour: str | None = None
    """A lever's own model, to go to in place of the call's."""
    continues: Stored | None = None
    """The stored reply that it continues."""
    dropped: Sequence[str] = ()
    """The paths of the ids that were taken out of its request."""
    booked_feature: str = ""
    """What budgets and the ledger have in place of a feature past the limit on names."""
    _prompt: Prompt | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        request = self.request
        tokens = -(-len(request.body) // BYTES_PER_TOKEN)
        if request.features.media:  # Its bytes say nothing of its tokens.
            with suppress(CallError):
                tokens = guess(self.prompt)
        self.traits = Traits(
            at_s=int(time.time()),
            input_tokens=tokens,
            max_tokens=min(request.cap or 0, _MAX_COUNT),
            answers=request.answers,
            stream=request.stream,
            tools=request.tools or bool(request.features.tools),
            images=request.features.media > 0 and has_images(request.body),
            effort=effort if (effort := request.effort.lower()) in EFFORTS else "",
        )

    @property
    def policy_facts(self) -> Facts:
        request = self.request
        return Facts(
            self.traits,
            self.metadata.request_id,
            *(self.team, self.key.label, self.user, self.feature, self.run),
            tags=self.tags,
            model=as_label(request.model),
            api=request.dialect.api,
        )

    @property
    def route(self) -> str:
        """The model that it is to go to."""
        return self.detour or self.decision.destination(self.traits) or self.request.model

    @property
    def team(self) -> str:
        return self.key.team or ""

    @property
    def prompt(self) -> Prompt:
        """A second copy of its text, which is kept only while it is small and still of use."""
        body = self.request.body
        prompt = self._prompt or self.request.dialect.prompt(body)
        self._prompt = prompt if body.weight <= QUICK_BYTES else None
        return prompt

    async def off_loop(self, work: Callable[[], _T]) -> _T:
        """For work that reads or copies the body. For a small one it is done in place."""
        return await unless_quick(self.team, self.request.body.weight, work)

    def forget_prompt(self) -> None:
        self._prompt = None

    def for_lever(self, lever: Lever, request: Request, detour: str | None = None) -> "Call":
        """A part of this call, whose attempts are numbered among its own."""
        part = replace(self, request=request, lever=lever, detour=detour)
        part.traits = msgspec.structs.replace(self.traits, aside=detour is not None)
        return part

    def attribution(self, target: Target) -> Attribution:
        """What decides which budgets apply to an attempt at `target`."""
        who, what = (self.team, self.key.id), (self.booked_feature or self.feature, *target)
        return attribution_in(*who, *what, self.request.model, self.user, self.run)

    def next_row(self, status: Status, target: Target | None, started_at: datetime) -> Row:
        """The ledger row of the next attempt, with no usage yet."""
        self.trail.attempts += 1
        return Row(
            id=f"{self.metadata.request_id}-{self.trail.attempts}",
            request_id=self.metadata.request_id,
            attempt=self.trail.attempts,
            started_at=started_at,
            team=self.team,
            key=self.key.label,
            key_id=self.key.id,
            user=self.user,
            feature=self.booked_feature or self.feature,
            run=self.run,
            tags=self.tags | {FEATURE_TAG: self.feature} if self.booked_feature else self.tags,
            api=self.request.dialect.api,
            requested_model=as_label(self.request.model),
            provider=target.provider if target else "",
            model=target.model if target else "",
            status=status,
            facts=self.traits,
            decision=self.decision,
        )


def call_of(http: web.Request, request_id: str, key: Key, request: Request) -> Call:
    headers = http.headers
    return Call(
        RequestMetadata(request_id, headers, http.query, key.team or ""),
        key,
        request,
        user=_label(headers, "x-tallygate-user") or as_label(request.user),
        feature=_label(headers, "x-tallygate-feature"),
        run=_label(headers, "x-tallygate-run") or _agent_session(headers),
        tags=read_tags(",".join(headers.getall("x-tallygate-tags", []))),
    )


def _label(headers: Mapping[str, str], name: str) -> str:
    return _checked(value, name) if (value := headers.get(name)) else ""


def _agent_session(headers: Mapping[str, str]) -> str:
    """These headers are not the gateway's own, so an odd value is no reason to refuse a call."""
    return as_label(next(filter(None, map(headers.get, _AGENT_SESSIONS)), "").strip())


def _checked(value: str, header: str) -> str:
    if not value.isascii():
        sent = value.encode(errors="surrogateescape")
        try:
            value = sent.decode()
        except UnicodeDecodeError:
            value = sent.decode("latin-1")  # As JavaScript's fetch sends it.
    if not is_label(value := value.strip()):
        limit = f"at most {MAX_LABEL_CHARS} characters, and no control character"
        raise invalid_request(f"A value in the {header} header may have {limit}.")
    return value


def read_tags(header: str) -> dict[str, str]:
    tags = {}
    for pair in filter(str.strip, header.split(",")):
        name, equals, value = pair.partition("=")
        if not equals or not TAG_NAME.fullmatch(name := name.strip()):
            raise invalid_request(
                "Write the x-tallygate-tags header as name=value,name=value. "
                "A name has up to 64 letters, digits and _.:/- characters."
            )
        tags[name] = _checked(value, "x-tallygate-tags")
    if len(tags) > MAX_TAGS:
        raise invalid_request(f"The x-tallygate-tags header may have at most {MAX_TAGS} tags.")
    return tags
