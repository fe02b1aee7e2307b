"""# Latent and sparse attention

DeepSeek's multi-head latent attention (MLA) caches one *latent* vector and one rotary vector for each token, which all
heads share. The prolog makes both, with the queries that match them. In DeepSeek's sparse attention, the *lightning
indexer* chooses K keys for each query, and attention reads only those.

The indexer and sparse attention have one head of keys, and share these layouts:

| Layout | Shape | Its lengths, an int32 tensor [B] |
|---|---|---|
| `BSND` | [B, S, N, D] | Optional: how many of each S tokens count |
| `TND` | [T, N, D] | Where each sequence ends |
| `PA_BSND`, for keys | [blocks, block_size, 1, D], with a multiple of 16 up to 1024 as `block_size` | Each sequence's length. Row b of the int32 `block_table` lists its blocks |

Keys that are not paged have the layout of the queries. With `sparse_mode=0` a query sees all keys of its sequence.
With 3, query i of Q sees the first `L - Q + i + 1` of L keys. `pre_tokens` and `next_tokens` must keep their defaults
in a forward operator, and a backward one ignores them.

`sparse_indices` is int32, with [1, K] in place of a query's [N, D], and counts from the start of the query's sequence.
As on the chip, a row is read up to its first -1, and no further than the query has keys, or blocks of them, to see. A
listed key that the query does not see is skipped, and one that is listed twice counts twice.

A length, a block or an index that is read and is out of range raises an error before anything is written. The
operators work in float32 on tiles of queries, so their memory grows with the sequence and not with its square. They
read the lengths on the host, so on a CUDA device they wait for it.
"""  # noqa: E501 (the table)
