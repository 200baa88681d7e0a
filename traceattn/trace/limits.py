"""Limits that keep a broken or hostile file from taking unbounded time or memory. Real traces stay far below."""

MAX_EVENT_BYTES = 32 << 20  # one event, or the text before or after the events
MAX_EXPANSION = 2000  # decompressed over stored size; real traces reach about 60
FREE_EXPANSION_BYTES = 64 << 20  # the ratio means nothing for a small file
MAX_DECOMPRESSOR_BYTES = 256 << 20
MAX_COMPRESSION_LAYERS = 4
MAX_LANES = 20_000  # threads and streams
MAX_SPAN_NS = 24 * 3600 * 10**9  # an event further than this from the rest has a broken clock
MAX_UNREADABLE_EVENTS = 20_000
MAX_REPORT_BYTES = 1 << 30  # of a report saved as JSON, which is read whole
MAX_TIME_US = 4e15  # two of these in nanoseconds still fit 63 bits
