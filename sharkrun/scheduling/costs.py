"""How long a step takes, learnt from the steps so far."""

_MEMORY = 0.99  # The weight that earlier steps keep at each new one.
_SWEEPS = 30


class CostModel:
    """Seconds = a fixed part + a part for each token + a part for each position attended to.

    A least-squares fit of the relative error, with no part below zero. It is refined from its
    last answer, so what a long run of similar steps cannot tell it stays as it was.
    """

    def __init__(self) -> None:
        self._parts = [0.0] * 3
        self._products = [[0.0] * 3 for _ in range(3)]
        self._sums = [0.0] * 3
        self._is_stale = False
        self._first_size = 0
        self.has_varied = False  # Until then, the fixed part cannot be told from the tokens'.

    def observe(self, num_tokens: int, num_attended: int, seconds: float) -> None:
        self._first_size = self._first_size or num_tokens
        self.has_varied |= num_tokens != self._first_size
        x = 1 / seconds, num_tokens / seconds, num_attended / seconds
        for i in range(3):
            self._sums[i] = self._sums[i] * _MEMORY + x[i]
            self._products[i] = [self._products[i][j] * _MEMORY + x[i] * x[j] for j in range(3)]
        self._is_stale = True

    def seconds(self, num_tokens: int, num_attended: int) -> float:
        """0 until a step has been measured."""
        if self._is_stale:
            self._refit()
        fixed, per_token, per_position = self._parts
        return fixed + per_token * num_tokens + per_position * num_attended

    def _refit(self) -> None:
        parts, self._is_stale = self._parts, False
        for i in (1, 0, 2) * _SWEEPS:  # Coordinate descent.
            row = self._products[i]
            if row[i]:
                error = self._sums[i] - row[0] * parts[0] - row[1] * parts[1] - row[2] * parts[2]
                parts[i] = max(parts[i] + error / row[i], 0.0)
