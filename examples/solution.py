"""Causal attention in plain Python. Run it as: python solution.py < identity.txt"""

import math
import sys

Matrix = list[list[float]]


def causal_attention(q: Matrix, k: Matrix, v: Matrix) -> Matrix:
    n, d = len(q), len(q[0])
    output = []
    for i in range(n):
        # 1. How well each key matches query i.
        scores = [sum(q[i][c] * k[j][c] for c in range(d)) / math.sqrt(d) for j in range(n)]
        # 2. Hide the future.
        masked = [-1e9 if j > i else scores[j] for j in range(n)]
        # 3. Softmax. Subtracting the largest score changes nothing, but keeps exp from overflowing.
        largest = max(masked)
        powers = [math.exp(score - largest) for score in masked]
        total = sum(powers)
        # 4. Average the values, with powers / total as the weights.
        output.append([sum(powers[j] * v[j][c] for j in range(n)) / total for c in range(d)])
    return output


if __name__ == "__main__":
    header, *rows = [[float(x) for x in line.split()] for line in sys.stdin if line.strip()]
    n = int(header[0])
    for row in causal_attention(rows[:n], rows[n : 2 * n], rows[2 * n :]):
        cells = [f"{round(x, 4) + 0.0:.4f}" for x in row]  # adding 0.0 turns -0.0 into 0.0
        print("[" + " ".join(cells) + "]")
