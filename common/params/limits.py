"""Ceilings on the keys whose absurd values would hang a run or crash a library, where no lack of memory stops it."""

MAX_SEQUENCE_LENGTH = 1 << 24

LIMITS = {
    "threads": 1024,
    "grad_accum_steps": 100_000,  # an update's batches are all in memory at once
    "prefetch_factor": 10_000,
    "max_sequence_length": MAX_SEQUENCE_LENGTH,
    "src_max_sequence_length": MAX_SEQUENCE_LENGTH,
    "tgt_max_sequence_length": MAX_SEQUENCE_LENGTH,
}
