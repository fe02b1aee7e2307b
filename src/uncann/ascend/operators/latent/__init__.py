"""# Latent and sparse attention

DeepSeek's multi-head latent attention (MLA) caches one short *latent* vector and one rotary vector for each token,
which all heads share. The prolog makes both, with the queries that match them.
"""
