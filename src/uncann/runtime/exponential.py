"""The constants of `exp`, which every backend evaluates alike:

e^x = 2^n * e^r, with n = rint(x / ln 2) and |r| <= ln(2) / 2
2 e^r = 2 + 2r + r^2 q(r)
"""

LOWEST, HIGHEST = -87.5, 89.0
"""Arguments are clamped to these, which give 0 and Inf."""

LOG2_E = 1.4426950408889634

# ln 2 in two parts. The first has 9 significant bits, so its product with any n is exact.
LN2_HIGH = 355 / 512
LN2_LOW = 0.6931471805599453 - LN2_HIGH

# One ulp of 1.5 * 2^23 is 1, so adding it rounds to an integer, which lands in the low bits. 126 biases n - 1: the
# result is 2 e^r times 2^(n-1), because 2^n is out of range at n = 128.
ROUNDER = 1.5 * 2**23 + 126

# q is the quartic of least relative error in e^r, 3.1e-09, by a minimax fit.
Q0, Q1, Q2, Q3, Q4 = 0.999999881, 0.333330393, 0.0833367854, 0.0167375617, 0.00276289345
