"""Know that an ordinary PNG or JPEG file is whole without decoding it. Any doubt is left to the decoder."""

import re
import struct
import zlib

from spillover.data.decoding import MAX_PIXELS

_PNG_START = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
_SAMPLES_BY_COLOUR_TYPE = {0: 1, 2: 3, 4: 2, 6: 4}
# Chunks that no decoder can trip over.
_PLAIN_CHUNKS = {b"IHDR", b"IDAT", b"IEND", b"pHYs", b"gAMA", b"sRGB", b"cHRM", b"tIME", b"tEXt", b"bKGD"}
# Larger files rest on their checksums: inflating them would cost most of what decoding does.
_MOST_INFLATED = 65536
_JPEG_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7]")
_BASELINE_FRAME, _SCAN, _APPLICATION = 0xC0, 0xDA, 0xE0


def is_whole_png(content: bytes) -> bool:
    if not content.startswith(_PNG_START) or len(content) < 33:
        return False
    width, height, bits, colour_type, methods = struct.unpack_from(">IIBB3s", content, 16)
    samples = _SAMPLES_BY_COLOUR_TYPE.get(colour_type)
    if bits != 8 or not samples or any(methods) or not 0 < width * height <= MAX_PIXELS:
        return False
    view, start, kind, stream = memoryview(content), 8, b"", []
    while start + 12 <= len(content) and kind != b"IEND":
        length, kind = struct.unpack_from(">I4s", content, start)
        end = start + 8 + length
        if kind not in _PLAIN_CHUNKS or zlib.crc32(view[start + 4 : end]).to_bytes(4) != view[end : end + 4]:
            return False
        if kind == b"IDAT":
            stream.append(view[start + 8 : end])
        start = end + 4
    row = 1 + width * samples
    if kind != b"IEND" or not stream:
        return False
    if row * height > _MOST_INFLATED:
        return True
    try:
        rows = zlib.decompressobj().decompress(b"".join(stream), row * height + 1)
    except zlib.error:
        return False
    # Each row starts with one of five filters.
    return len(rows) == row * height and max(rows[::row]) < 5


def jpeg_tables(content: bytes) -> bytes | None:
    """What a baseline JPEG's decoder is set up with, if its one scan runs unbroken to the file's end.

    Nothing else can stop a decoder, so once one such file has decoded, all with the same tables will.
    """
    if not content.startswith(b"\xff\xd8"):
        return None
    start, marker, tables, pixels = 2, 0, [], 0
    while marker != _SCAN:
        if start + 9 > len(content) or content[start] != 0xFF:
            return None
        marker, length = struct.unpack_from(">BH", content, start + 1)
        segment = content[start : start + 2 + length]
        if marker == _BASELINE_FRAME:
            height, width = struct.unpack_from(">HH", content, start + 5)
            pixels, segment = width * height, segment[:5] + segment[9:]
        tables.append(segment if marker < _APPLICATION else segment[:2])
        start += 2 + length
    end = _JPEG_MARKER.search(content, start)
    return b"".join(tables) if end and end[0] == b"\xff\xd9" and 0 < pixels <= MAX_PIXELS else None
