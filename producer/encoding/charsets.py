"""Text from databases whose bytes PostgreSQL cannot always turn into UTF-8.

One such byte would make the server end the stream, for every table, at the same place each time. So these databases
are read as stored and converted here. A byte that means nothing becomes U+FFFD, and the value is rescued in hex.
"""

from schemas.kernel import EXACT, NEAREST, Bytes, Ints, compiled, put_long

_REPLACEMENT = 0xFFFD
_HEX_DIGITS = tuple(b"0123456789abcdef")
_BACKSLASH, _X = b"\\x"
_CODECS = {
    "SQL_ASCII": "utf-8",  # which the server never checked
    "LATIN3": "iso8859-3",
    **{f"ISO_8859_{number}": f"iso8859-{number}" for number in (6, 7, 8)},
    **{f"WIN{number}": f"cp{number}" for number in (874, *range(1250, 1259))},
}


def stored_codec(server_encoding: str) -> str | None:
    """None where the server's own conversion serves."""
    return _CODECS.get(server_encoding)


def charset_of(codec: str | None) -> list[int]:
    """For the kernels: the code point of each byte from 128 on, or -1; one entry for UTF-8 that needs checking."""
    if codec in (None, "utf-8"):
        return [0] if codec else []
    return [ord(text) if (text := bytes([byte]).decode(str(codec), "ignore")) else -1 for byte in range(128, 256)]


@compiled
def _utf8_width(code: int) -> int:
    return 1 if code < 0x80 else 2 if code < 0x800 else 3 if code < 0x10000 else 4


@compiled
def _read_character(text: Bytes, at: int, end: int, charset: Ints) -> tuple[int, int]:
    """Gives its code point, or -1, and where the next one starts."""
    lead = text[at] & 0xFF  # widens it for Numba
    if lead < 0x80 or len(charset) > 1:
        return (lead if lead < 0x80 else charset[lead - 0x80]), at + 1
    width = 2 if lead < 0xE0 else 3 if lead < 0xF0 else 4
    if not 0xC2 <= lead <= 0xF4 or at + width > end:
        return -1, at + 1
    code = lead & (0x7F >> width)
    for index in range(at + 1, at + width):
        if text[index] & 0xC0 != 0x80:
            return -1, at + 1
        code = code << 6 | text[index] & 0x3F
    is_sound = _utf8_width(code) == width and code <= 0x10FFFF and not 0xD800 <= code <= 0xDFFF
    return (code, at + width) if is_sound else (-1, at + 1)


@compiled
def put_converted(out: Bytes, at: int, text: Bytes, start: int, end: int, charset: Ints) -> tuple[int, int]:
    size, fit, index = 0, EXACT, start
    while index < end:
        code, index = _read_character(text, index, end, charset)
        size, fit = size + _utf8_width(_REPLACEMENT if code < 0 else code), NEAREST if code < 0 else fit
    at = put_long(out, at, size)
    while start < end:
        code, start = _read_character(text, start, end, charset)
        code = _REPLACEMENT if code < 0 else code
        width = _utf8_width(code)
        out[at] = code if width == 1 else (0xF00 >> width | code >> 6 * (width - 1)) & 0xFF
        for step in range(1, width):
            out[at + step] = 0x80 | code >> 6 * (width - 1 - step) & 0x3F
        at += width
    return at, fit


@compiled
def put_exact(out: Bytes, at: int, text: Bytes, start: int, end: int, charset: Ints) -> int:
    """The text if it converts, and otherwise its bytes as a bytea literal."""
    after, fit = put_converted(out, at, text, start, end, charset)
    if fit == EXACT:
        return after
    at = put_long(out, at, 2 + 2 * (end - start))
    out[at], out[at + 1] = _BACKSLASH, _X
    for index in range(start, end):
        at += 2
        out[at], out[at + 1] = _HEX_DIGITS[text[index] >> 4], _HEX_DIGITS[text[index] & 15]
    return at + 2
