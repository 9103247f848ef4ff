"""The API's objects for a request's replies, whole or as the chunks of a stream."""

import secrets
import time
from abc import ABC, abstractmethod
from typing import Any

from noria.commands.serving.intake import Order
from noria.commands.serving.messages import api_call, api_message
from noria.engine.sampling import TokenProbability
from noria.engine.service import Progress, Served
from noria.text.tokenizer import Tokenizer

Json = dict[str, Any]

_FINISH_REASONS = {"eos": "stop", "stop": "stop", "length": "length", "context": "length"}
_LEAST_LOGPROB = -9999.0  # JSON has no infinity


class Completion(ABC):
    id_prefix: str
    whole_kind: str
    chunk_kind: str

    def __init__(self, order: Order, model: str, tokenizer: Tokenizer) -> None:
        self.order, self._tokenizer = order, tokenizer
        self._head = {"id": self.id_prefix + secrets.token_hex(12), "created": int(time.time()), "model": model}
        self._indexes = {reply: index for index, reply in enumerate(order.replies)}
        self._tokens_sent = dict.fromkeys(order.replies, 0)
        self._with_usage = bool(order.ask.stream_options.include_usage)
        self._no_usage: Json = {"usage": None} if self._with_usage else {}

    @abstractmethod
    def _opening(self, reply: Served) -> Json | None:
        """The choice that opens a reply's stream."""

    @abstractmethod
    def _choices(self, progress: Progress, whole: bool) -> list[Json]:
        """Without their index."""

    def _new_probabilities(self, progress: Progress) -> list[TokenProbability] | None:
        reply = progress.reply
        if reply.request.logprobs is None:
            return None
        start, self._tokens_sent[reply] = self._tokens_sent[reply], progress.n_tokens
        new = reply.probabilities[start : progress.n_tokens]
        return [each for each in new if each.id not in self._tokenizer.end_tokens]

    def _bytes(self, token: int) -> bytes:
        return self._tokenizer.piece(token, show_control=True)

    def _name(self, token: int) -> str:
        return self._bytes(token).decode(errors="backslashreplace")

    def _choice(self, reply: Served, fields: Json) -> Json:
        return {"index": self._indexes[reply], "logprobs": None, "finish_reason": None} | fields

    def _chunk(self, choices: list[Json]) -> Json:
        return {**self._head, "object": self.chunk_kind, "choices": choices} | self._no_usage

    def _totals(self) -> Json:
        replies = self.order.replies
        firsts = replies[:: self.order.ask.n]
        prompt, completion = sum(len(r.request.prompt) for r in firsts), sum(len(r.output) for r in replies)
        usage = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
        timings = {
            "prompt_ms": 1e3 * replies[0].prefill_seconds,
            "prompt_per_second": replies[0].prefill_rate,
            "predicted_per_second": replies[0].decode_rate,
            "draft_n": sum(reply.drafted for reply in replies),
            "draft_n_accepted": sum(reply.accepted for reply in replies),
        }
        details = {"prompt_tokens_details": {"cached_tokens": sum(reply.reused for reply in firsts)}}
        return {"usage": usage | details, "timings": timings}

    def whole(self, ends: list[Progress]) -> Json:
        ends = sorted(ends, key=lambda end: self._indexes[end.reply])
        choices = [self._choice(end.reply, self._choices(end, True)[0]) for end in ends]
        return {**self._head, "object": self.whole_kind, "choices": choices, **self._totals()}

    def first_chunks(self) -> list[Json]:
        openings = ((reply, self._opening(reply)) for reply in self.order.replies)
        return [self._chunk([self._choice(reply, opening)]) for reply, opening in openings if opening]

    def chunks(self, progress: Progress) -> list[Json]:
        return [self._chunk([self._choice(progress.reply, choice)]) for choice in self._choices(progress, False)]

    def last_chunks(self) -> list[Json]:
        return [self._chunk([]) | self._totals()] if self._with_usage else []


def _ending(reply: Served, has_calls: bool = False) -> Json:
    reason = _FINISH_REASONS[str(reply.finish_reason)]
    return {"finish_reason": "tool_calls" if has_calls and reason == "stop" else reason, "seed": reply.sampler.seed}


class ChatCompletion(Completion):
    id_prefix, whole_kind, chunk_kind = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, order: Order, model: str, tokenizer: Tokenizer) -> None:
        super().__init__(order, model, tokenizer)
        self._parts = {reply: order.parts() for reply in order.replies}

    def _opening(self, reply: Served) -> Json:
        return {"delta": {"role": "assistant", "content": ""}}

    def _scored(self, token: int, logprob: float) -> Json:
        return {"token": self._name(token), "logprob": max(logprob, _LEAST_LOGPROB), "bytes": list(self._bytes(token))}

    def _choices(self, progress: Progress, whole: bool) -> list[Json]:
        reply, parts = progress.reply, self._parts[progress.reply]
        reasoning, content = parts.push(progress.pieces)
        rest, calls = parts.finish() if progress.is_last else ("", [])
        scores = None
        if (new := self._new_probabilities(progress)) is not None:
            rows = [self._scored(p.id, p.logprob) | {"top_logprobs": [self._scored(*t) for t in p.top]} for p in new]
            scores = {"content": rows}
        if whole:
            message = api_message(reasoning, content + rest, calls)
            return [{"message": message, "logprobs": scores, **_ending(reply, bool(calls))}]
        delta = {name: text for name, text in (("reasoning_content", reasoning), ("content", content + rest)) if text}
        choices: list[Json] = [{"delta": delta, "logprobs": scores}] if delta or new else []
        choices += [{"delta": {"tool_calls": [{"index": at, **api_call(call)}]}} for at, call in enumerate(calls)]
        return [*choices, {"delta": {}, **_ending(reply, bool(calls))}] if progress.is_last else choices


class TextCompletion(Completion):
    id_prefix, whole_kind, chunk_kind = "cmpl-", "text_completion", "text_completion"

    def __init__(self, order: Order, model: str, tokenizer: Tokenizer) -> None:
        super().__init__(order, model, tokenizer)
        self._offsets = dict.fromkeys(order.replies, 0)

    def _echo(self, reply: Served) -> str:
        ask: Any = self.order.ask
        if not ask.echo:
            return ""
        given = ask.prompt if isinstance(ask.prompt, str) else ask.prompt[self._indexes[reply] // ask.n]
        return given if isinstance(given, str) else self._tokenizer.decode(reply.request.prompt)

    def _opening(self, reply: Served) -> Json | None:
        return {"text": echo} if (echo := self._echo(reply)) else None

    def _scores(self, reply: Served, new: list[TokenProbability]) -> Json:
        offsets = []
        for each in new:
            offsets.append(self._offsets[reply])
            self._offsets[reply] += sum(byte & 0xC0 != 0x80 for byte in self._tokenizer.piece(each.id))
        return {
            "tokens": [self._name(each.id) for each in new],
            "token_logprobs": [max(each.logprob, _LEAST_LOGPROB) for each in new],
            "top_logprobs": [{self._name(t): max(score, _LEAST_LOGPROB) for t, score in each.top} for each in new],
            "text_offset": offsets,
        }

    def _choices(self, progress: Progress, whole: bool) -> list[Json]:
        reply, new = progress.reply, self._new_probabilities(progress)
        text = (self._echo(reply) if whole else "") + "".join(piece.text for piece in progress.pieces)
        choice = {"text": text, "logprobs": None if new is None else self._scores(reply, new)}
        return [choice | _ending(reply)] if progress.is_last else [choice] if text or new else []
