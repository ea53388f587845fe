"""Chat messages, and their byte-exact encoding into a request body."""

from hashlib import sha256
from typing import Any, Literal

import msgspec

from replay.events import Value

_BODY_PREFIX = b'{"messages":['
_NON_ALNUM_TO_SPACE = bytes(byte if bytes([byte]).isalnum() else ord(" ") for byte in range(256))
"""A table for `bytes.translate`, which is much faster here than a regular expression."""


class Call(Value, frozen=True):
    """A tool call as stored in the history. The stored response body keeps the call as the server sent it."""

    id: str
    name: str
    arguments: str
    """Always a JSON object, because servers reject a history with any other value."""
    command: str | None = None
    """For a well-formed shell call, the command to execute."""
    error: str | None = None
    """The reason that the call is malformed. A malformed call is never executed."""
    recorded: int | None = None
    """In a self-replay, the index of the donor turn that answers the call."""
    departure: str | None = None
    """In a self-replay, the reason that no recording answers the call."""
    cut: bool = False
    """Whether the call is malformed because the token budget was exhausted inside it."""


class OpaqueFields(Value, frozen=True):
    """The fields of a reply that only its provider can interpret, such as signed or encrypted reasoning."""

    owner: str
    """The `opaque_owner` of the server that sent these fields. They are never sent to another server."""
    message: dict[str, Any]
    calls: tuple[dict[str, Any], ...]
    """The opaque fields of each tool call, in call order."""


class MessageFormat(Value, frozen=True):
    """The encoding of messages that a server accepts."""

    reasoning_keys: tuple[str, ...] = ("reasoning_content",)
    """The message keys that contain reasoning."""
    opaque_owner: str | None = None
    """An identifier (address and model) of the server whose opaque fields are recorded and sent back to it."""
    call_id_length: int | None = None
    """If set, a call id that is not alphanumeric and of this length is replaced by a prefix of its hash."""
    turn_defaults: dict[str, Any] = {}  # noqa: RUF012
    """The fields that every assistant message must have."""
    call_defaults: dict[str, Any] = {}  # noqa: RUF012
    """The substitute opaque fields for a call that the server did not generate."""
    empty_texts: dict[str, str] = {}  # noqa: RUF012
    """For each role whose messages must not be empty, the content that is sent instead."""
    separates_turns: bool = False
    """Whether an empty system message is sent between two assistant messages, so that the server keeps both."""

    def encode_call_id(self, call_id: str) -> str:
        if self.call_id_length is None or (len(call_id) == self.call_id_length and call_id.encode().isalnum()):
            return call_id
        return sha256(call_id.encode()).hexdigest()[: self.call_id_length]


DEFAULT_FORMAT = MessageFormat()


class Message(Value, frozen=True):
    """One message of a conversation. A tool result has the `call_id` of the call that it answers."""

    role: Literal["system", "user", "assistant", "tool"]
    content: str
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    call_id: str | None = None
    opaque: OpaqueFields | None = None
    """The provider-specific fields. They may contain reasoning, so truncating or editing must clear them."""

    def to_request_dict(self, message_format: MessageFormat = DEFAULT_FORMAT) -> dict[str, Any]:
        """Return the message as a server with `message_format` receives it."""
        encode_call_id = message_format.encode_call_id
        if self.call_id is not None:
            return {"role": self.role, "tool_call_id": encode_call_id(self.call_id), "content": self.content}
        content = self.content if self.content or self.calls else message_format.empty_texts.get(self.role, "")
        fields: dict[str, Any] = {"role": self.role, "content": content}
        if self.role == "assistant":
            fields |= message_format.turn_defaults
        if self.reasoning:
            fields |= dict.fromkeys(message_format.reasoning_keys, self.reasoning)
        opaque = self.opaque if self.opaque and self.opaque.owner == message_format.opaque_owner else None
        if self.calls:
            extras = opaque.calls if opaque and any(opaque.calls) else [message_format.call_defaults] * len(self.calls)
            fields["tool_calls"] = [
                {
                    "type": "function",
                    "function": {"name": call.name, "arguments": call.arguments},
                    "id": encode_call_id(call.id),
                    **extra,
                }
                for call, extra in zip(self.calls, extras, strict=True)
            ]
        return fields | opaque.message if opaque else fields


class Conversation:
    """An append-only list of messages. Each is encoded and hashed once, so the cost is linear in the run's length."""

    def __init__(self, messages: list[Message], message_format: MessageFormat = DEFAULT_FORMAT) -> None:
        self.messages = messages
        self.message_format = message_format
        self._buffer = bytearray(_BODY_PREFIX)
        self._offsets = [len(_BODY_PREFIX)]  # The buffer length after 0, 1, 2... messages.
        self._hash = sha256(_BODY_PREFIX)
        self._word_count = self._counted_messages = 0
        self._replaced: tuple[tuple[str, str, int], list[Message]] | None = None

    def copy_with(self, added: list[Message]) -> "Conversation":
        """Return a copy that ends with the messages `added`. The earlier messages are not encoded or hashed again."""
        self._encode_new_messages()
        copy = Conversation([*self.messages, *added], self.message_format)
        copy._buffer, copy._offsets, copy._hash = self._buffer.copy(), self._offsets.copy(), self._hash.copy()
        return copy

    def replace_text(self, old: str, new: str) -> list[Message]:
        """Return the messages with `old` replaced by `new` in every field. The last result is cached."""
        key, cached = (old, new, len(self.messages)), self._replaced
        if not cached or cached[0] != key:
            encoded = msgspec.json.encode(self.messages).replace(old.encode(), new.encode())
            self._replaced = cached = key, msgspec.json.decode(encoded, type=list[Message])
        return cached[1]

    def build_body(self, count: int, settings: str) -> bytes:
        """Return the request body with the first `count` messages and `settings`."""
        self._encode_new_messages()
        return b"".join((memoryview(self._buffer)[: self._offsets[count]], _encode_body_suffix(settings)))

    def compute_hash_and_size(self, settings: str) -> tuple[str, int]:
        """Return the SHA-256 and size in bytes of the request body with all messages and `settings`."""
        self._encode_new_messages()
        digest, suffix = self._hash.copy(), _encode_body_suffix(settings)
        digest.update(suffix)
        return digest.hexdigest(), len(self._buffer) + len(suffix)

    def count_words(self) -> int:
        """Count the alphanumeric runs in message contents, an approximate lower bound on the token count."""
        for message in self.messages[self._counted_messages :]:
            self._word_count += len(message.content.encode().translate(_NON_ALNUM_TO_SPACE).split())
        self._counted_messages = len(self.messages)
        return self._word_count

    def _encode_new_messages(self) -> None:
        for index in range(len(self._offsets) - 1, len(self.messages)):
            message, separator = self.messages[index], b"," if index else b""
            is_second_reply = index and message.role == self.messages[index - 1].role == "assistant"
            if is_second_reply and self.message_format.separates_turns:
                separator = b',{"role":"system","content":""},'
            encoded = separator + msgspec.json.encode(message.to_request_dict(self.message_format))
            self._buffer += encoded
            self._hash.update(encoded)
            self._offsets.append(len(self._buffer))


def _encode_body_suffix(settings: str) -> bytes:
    """Return the bytes that close the message list and append the fields of the JSON object `settings`."""
    return b"]," + settings.removeprefix("{").encode()
